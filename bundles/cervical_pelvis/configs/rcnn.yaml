# Table 1: a residual encoder-decoder without skip connections, standing in for the RCNN baseline.
network_def::residual: true
network_def::skip_connections: false
