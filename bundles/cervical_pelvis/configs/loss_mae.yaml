# Table 2: weighted MAE alone.
loss_weights: [1, 0, 0]
