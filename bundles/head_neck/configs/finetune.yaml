# Go on from another run's weights, gently and at full resolution. Name it with `--initial_run RUN`.
initial_run: ""
stage_epochs: [20]
stage_shrink: [1]
learning_rate: 0.00005
