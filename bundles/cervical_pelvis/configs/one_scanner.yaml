# Table 4: train and validate on one scanner's cases. Name it with `--scanners '["NAME"]'`.
scanners: null
