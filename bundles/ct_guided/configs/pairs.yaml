# Learn a clinic's scanner from its own pairs of CBCT and planning CT. Give this to both `prepare` and `train`.
pair_transforms:
  - {_target_: cbct2ct.transforms.LoadScand, keys: [label]}
  - {_target_: cbct2ct.transforms.RegisterCTd, keys: label, deformable: true, device: "@device"}
  - {_target_: cbct2ct.transforms.AirOffsetd, keys: label, fov_key: valid}
  - {_target_: cbct2ct.transforms.MaskDifferencesd, keys: label}
  - {_target_: cbct2ct.transforms.SetAirOutsided, keys: [label]}
cases: {_target_: cbct2ct.cases.find.pair_cases, source: "@source", series: "@series", mask_method: "@mask_method"}
preparation::dataset::data::labelled: true
simulated_share: 0.3
