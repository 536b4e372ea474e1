# python -m monai.bundle run inference --config_file RUN/configs/inference.json --dataset_dir SCANS --output_dir OUT
bundle_root: {_target_: cbct2ct.training.bundle_root}
device: {_target_: cbct2ct.training.choose_device}
dataset_dir: null
series: []
ct: null
output_dir: synthetic_ct
overwrite: false
site: null
other_runs: []
inference_batch_size: 1
crop_grows_to_body: true

# What the network sees. A run's inference config gets these from its training config.
pixel_mm: 2.0
crop_size: [256, 256]
window_hu: [-1000, 3071]
mask_opening_mm: 6.0
mask_closing_mm: 4.0
context_slices: 0
skip_air: false

network_def:
  _target_: cbct2ct.networks.UNet
  widths: [32, 64, 128, 256, 512, 1024, 2048]
  context_slices: "@context_slices"
  residual: false
  batch_norm: false
  relu_after_transpose: true
  skip_connections: true
  unshuffle: 1
  predict_correction: false

scan_transforms:
  - {_target_: cbct2ct.transforms.LoadScand, keys: [image, label, mask], allow_missing_keys: true}
  - {_target_: Orientationd, keys: image, axcodes: LPS, labels: null}
  - {_target_: cbct2ct.transforms.FieldOfViewd}
  - {_target_: cbct2ct.transforms.AirOffsetd}
  - {_target_: cbct2ct.transforms.BodyMaskd, opening_mm: "@mask_opening_mm", closing_mm: "@mask_closing_mm"}
grid_transforms:
  - _target_: cbct2ct.transforms.Keepd
    keys: [image, label, body, valid]
    prefix: full_
    allow_missing_keys: true
  - {_target_: cbct2ct.transforms.SetAirOutsided, keys: [image, label], allow_missing_keys: true}
  - {_target_: cbct2ct.transforms.Windowd, keys: [image, label], window_hu: "@window_hu", allow_missing_keys: true}
  - _target_: cbct2ct.transforms.ResampleSlicesd
    keys: [image, label, body, valid]
    pixel_mm: "@pixel_mm"
    allow_missing_keys: true
  - _target_: cbct2ct.transforms.CropAroundBodyd
    keys: [image, label, body, valid]
    size: "@crop_size"
    grow: "@crop_grows_to_body"
    allow_missing_keys: true
  - {_target_: cbct2ct.transforms.ToAttenuationd, keys: [image, label], allow_missing_keys: true}

inferer:
  _target_: cbct2ct.networks.SliceStackInferer
  context_slices: "@context_slices"
  batch_size: "@inference_batch_size"
  skip_air: "@skip_air"
preprocessing: {_target_: Compose, transforms: $@scan_transforms + @grid_transforms}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: cbct2ct.transforms.ApplyCorrectiond}
dataset:
  _target_: Dataset
  data: {_target_: cbct2ct.training.case_items, source: "@dataset_dir", need_ct: false, ct: "@ct", series: "@series"}
  transform: "@preprocessing"
evaluator:
  _target_: cbct2ct.training.Converter
  load_network:
    _target_: cbct2ct.networks.load_trained
    _mode_: callable
    network: "@network_def"
    bundle_root: "@bundle_root"
    other_runs: "@other_runs"
  open_writer:
    _target_: cbct2ct.workflows.convert.ResultWriter
    _mode_: callable
    bundle_root: "@bundle_root"
    other_runs: "@other_runs"
    site: "@site"
  dataset: "@dataset"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
  device: "@device"

initialize:
  - {_target_: cbct2ct.training.explain_errors}
run:
  - $@evaluator.run()
  - $@evaluator.raise_failures()
inference: "@run"
