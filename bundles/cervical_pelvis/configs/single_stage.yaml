# Table 3: the same epochs, all at full resolution.
stage_shrink: [1, 1, 1]
