# python -m monai.bundle run inference --config_file RUN/configs/inference.json --dataset_dir SCANS --output_dir OUT
bundle_root: {_target_: cbct2ct.training.bundle_root}
device: {_target_: cbct2ct.training.choose_device}
dataset_dir: null
series: []
ct: null
find_ct: false  # A CT that merely lies beside a CBCT may be its ground truth.
extend_mm: null
frame: cbct
insist: false
rtstruct: null
deform_targets: false
dose: false
rtplan: null
rtdose: null
isocentre: null
output_dir: synthetic_ct
overwrite: false
site: null
other_runs: []
inference_batch_size: 1
crop_grows_to_body: true

# What the network sees. A run's inference config gets these from its training config.
pixel_mm: 1.0
crop_size: [400, 400]
window_hu: [-1000, 1500]
mask_method: auto
mask_opening_mm: 6.0
mask_closing_mm: 4.0
context_slices: 0
skip_air: false
seen_ranges: null  # By default, those of the training cases.

network_def:
  _target_: cbct2ct.networks.UNet
  widths: [64, 128, 256, 512, 1024]
  context_slices: "@context_slices"
  residual: true
  batch_norm: true
  relu_after_transpose: false
  skip_connections: true
  unshuffle: 1
  predict_correction: false

scan_transforms:
  - {_target_: cbct2ct.transforms.LoadScand, keys: [image, label], allow_missing_keys: true}
  - {_target_: Orientationd, keys: image, axcodes: LPS, labels: null}
  - {_target_: cbct2ct.transforms.FieldOfViewd}
  - {_target_: cbct2ct.transforms.AirOffsetd}
  - _target_: cbct2ct.transforms.BodyMaskd
    method: "@mask_method"
    opening_mm: "@mask_opening_mm"
    closing_mm: "@mask_closing_mm"
grid_transforms:
  - _target_: cbct2ct.transforms.Keepd
    keys: [image, label, body, valid, field]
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
first_transforms:
  - {_target_: cbct2ct.transforms.LoadTreatmentd, dose: "@dose", isocentre: "@isocentre"}
  - {_target_: cbct2ct.transforms.StartPlanningCTd}
planning_transforms:
  - {_target_: cbct2ct.transforms.PlacePlanningCTd, deformable: true, device: "@device", extend_mm: "@extend_mm"}
preprocessing: {_target_: Compose, transforms: $@first_transforms + @scan_transforms + @planning_transforms + @grid_transforms}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: cbct2ct.transforms.ApplyCorrectiond}
    - {_target_: cbct2ct.transforms.ExtendWithCTd}
    - {_target_: cbct2ct.transforms.CheckResultd, seen_ranges: "@seen_ranges"}
    - {_target_: cbct2ct.transforms.ChooseFramed, frame: "@frame"}
    - {_target_: cbct2ct.transforms.CarryContoursd, deform_targets: "@deform_targets"}
    - {_target_: cbct2ct.transforms.EstimateDosed, deform_targets: "@deform_targets", site: "@site"}
dataset:
  _target_: Dataset
  data:
    _target_: cbct2ct.training.conversion_items
    source: "@dataset_dir"
    ct: "@ct"
    find_ct: "@find_ct"
    series: "@series"
    dose: "@dose"
    rtstruct: "@rtstruct"
    rtplan: "@rtplan"
    rtdose: "@rtdose"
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
    _target_: cbct2ct.workflows.results.ResultWriter
    _mode_: callable
    bundle_root: "@bundle_root"
    other_runs: "@other_runs"
    site: "@site"
    insist: "@insist"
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
