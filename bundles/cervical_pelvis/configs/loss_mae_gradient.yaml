# Table 2: weighted MAE with gradient difference.
loss_weights: [1, 0, 2]
