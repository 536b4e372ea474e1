# Go on from `--initial_run RUN`, or from the shipped weights with `--initial_run ct_guided`.
initial_run: ""
learning_rate: 0.001
freeze_norms_from: 0
