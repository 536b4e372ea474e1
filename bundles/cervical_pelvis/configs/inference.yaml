# python -m monai.bundle run inference --config_file RUN/configs/inference.json --dataset_dir SCANS --output_dir OUT
bundle_root: {_target_: cbct2ct.training.bundle_root}  # This bundle's folder. With a plain ConfigParser, set it.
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
reg: null
isocentre: null
output_dir: synthetic_ct
overwrite: false
site: null
goals: null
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
patch_slices: 16  # For a 3D network.
denoise: false  # For ApplyCorrectiond.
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
  - {_target_: cbct2ct.transforms.FieldOfViewd, keys: image}
  - {_target_: cbct2ct.transforms.AirOffsetd, keys: image}
  - _target_: cbct2ct.transforms.BodyMaskd
    keys: image
    method: "@mask_method"
    opening_mm: "@mask_opening_mm"
    closing_mm: "@mask_closing_mm"
    device: "@device"
grid_transforms:
  - _target_: cbct2ct.transforms.AliasItemsd
    keys: [image, label, body, valid, fov_mask]
    prefix: full_
    allow_missing_keys: true
  - {_target_: cbct2ct.transforms.SetAirOutsided, keys: [image, label], allow_missing_keys: true}
  - {_target_: cbct2ct.transforms.Windowd, keys: [image, label, planning_ct], window_hu: "@window_hu", allow_missing_keys: true}
  - _target_: cbct2ct.transforms.ResampleSlicesd
    keys: [image, label, body, valid, planning_ct]
    pixel_mm: "@pixel_mm"
    allow_missing_keys: true
  - _target_: cbct2ct.transforms.CropAroundBodyd
    keys: [image, label, body, valid, planning_ct]
    size: "@crop_size"
    grow: "@crop_grows_to_body"
    allow_missing_keys: true
  - {_target_: cbct2ct.transforms.ToAttenuationd, keys: [image, label, planning_ct], allow_missing_keys: true}

inferer:
  _target_: cbct2ct.networks.SliceStackInferer
  context_slices: "@context_slices"
  batch_size: "@inference_batch_size"
  skip_air: "@skip_air"
  patch_slices: "@patch_slices"
handlers: []
planning_ct_cache: {_target_: cbct2ct.planning_ct.cache.PlanningCTCache}
first_transforms:
  - {_target_: cbct2ct.transforms.LoadTreatmentd, keys: case, allow_missing_keys: true, dose: "@dose", isocentre: "@isocentre"}
  - {_target_: cbct2ct.transforms.StartPlanningCTd, keys: case, allow_missing_keys: true, cache: "@planning_ct_cache"}
planning_transforms:
  - {_target_: cbct2ct.transforms.PlacePlanningCTd, keys: image, deformable: true, device: "@device", extend_mm: "@extend_mm"}
preprocessing: {_target_: Compose, transforms: $@first_transforms + @scan_transforms + @planning_transforms + @grid_transforms}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: cbct2ct.transforms.ApplyCorrectiond, keys: pred, denoise: "@denoise"}
    - {_target_: cbct2ct.transforms.ExtendWithCTd, keys: pred}
    - {_target_: cbct2ct.transforms.CheckResultd, keys: pred, seen_ranges: "@seen_ranges"}
    - {_target_: cbct2ct.transforms.ChooseFramed, keys: [pred, source, spread, doubt], allow_missing_keys: true, frame: "@frame"}
    - {_target_: cbct2ct.transforms.CarryContoursd, keys: pred, deform_targets: "@deform_targets"}
    - {_target_: cbct2ct.transforms.EstimateDosed, keys: cbct_frame_pred, deform_targets: "@deform_targets", site: "@site", goals: "@goals"}
cases:
  _target_: cbct2ct.cases.find.conversion_cases
  source: "@dataset_dir"
  ct: "@ct"
  find_ct: "@find_ct"
  series: "@series"
  dose: "@dose"
  rtstruct: "@rtstruct"
  rtplan: "@rtplan"
  rtdose: "@rtdose"
  reg: "@reg"
  isocentre: "@isocentre"
  mask_method: "@mask_method"
find_cases:  # The same, for each entry of your own `dataset::data`.
  _mode_: callable
  _target_: cbct2ct.cases.find.conversion_cases
  source: "@dataset_dir"
  ct: "@ct"
  find_ct: "@find_ct"
  series: "@series"
  dose: "@dose"
  rtstruct: "@rtstruct"
  rtplan: "@rtplan"
  rtdose: "@rtdose"
  reg: "@reg"
  isocentre: "@isocentre"
  mask_method: "@mask_method"
dataset:
  _target_: Dataset
  data: {_target_: cbct2ct.transforms.case_items, cases: "@cases", labelled: false}
  transform: "@preprocessing"
evaluator:
  _target_: cbct2ct.conversion.converter.Converter
  load_network:
    _target_: cbct2ct.networks.load_trained
    _mode_: callable
    network: "@network_def"
    bundle_root: "@bundle_root"
    other_runs: "@other_runs"
  open_writer:
    _target_: cbct2ct.conversion.writer.ResultWriter
    _mode_: callable
    bundle_root: "@bundle_root"
    other_runs: "@other_runs"
    site: "@site"
    insist: "@insist"
    mask_method: "@mask_method"
    pixel_mm: "@pixel_mm"
    window_hu: "@window_hu"
    context_slices: "@context_slices"
  planning_ct_cache: "@planning_ct_cache"
  dataset: "@dataset"
  find_cases: "@find_cases"
  inferer: "@inferer"
  context_slices: "@context_slices"
  val_handlers: "@handlers"
  postprocessing: "@postprocessing"
  output_dir: "@output_dir"
  overwrite: "@overwrite"
  device: "@device"

initialize:
  - {_target_: cbct2ct.cli.process.run_as_command}
run:
  - $@evaluator.run()
  - $@evaluator.raise_failures()
inference: "@run"
