# Table 2: weighted MAE with MS-SSIM.
loss_weights: [1, 3, 0]
