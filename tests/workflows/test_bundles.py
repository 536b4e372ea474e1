"""The stock bundles and their exports, against MONAI's own checks."""

import json
import shutil
import zipfile
from pathlib import Path

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import cbct2ct
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.manifest import write_csv
from cbct2ct.networks.trained import network_of
from cbct2ct.store import bundles
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.export import export
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from small_jobs import COARSE, TINY, as_options, voxels, weights

NAMES = ["cervical_pelvis", "head_neck"]
# The keys and types that MONAI's bundle specification requires. The zoo's own schema file needs the network.
TENSOR = {
    "type": "object",
    "required": [
        "type",
        "format",
        "num_channels",
        "spatial_shape",
        "dtype",
        "value_range",
        "is_patch_data",
        "channel_def",
    ],
}
TEXTS = [
    "schema",
    "version",
    "monai_version",
    "pytorch_version",
    "numpy_version",
    "task",
    "description",
    "authors",
    "copyright",
]
SCHEMA = {
    "required": [*TEXTS, "required_packages_version", "changelog", "network_data_format"],
    "properties": dict.fromkeys(TEXTS, {"type": "string"})  # noqa: RUF024
    | {
        "eval_metrics": {"additionalProperties": {"type": "number"}},
        "network_data_format": {
            "required": ["inputs", "outputs"],
            "properties": {
                "inputs": {"required": ["image"], "additionalProperties": TENSOR},
                "outputs": {"required": ["pred"], "additionalProperties": TENSOR},
            },
        },
    },
}

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file", "ignore:.*torch.jit")


@pytest.fixture(
    scope="module", params=[(name, preset) for name in NAMES for preset in ("paper", "compact")], ids="-".join
)
def exported(request, manifest, prepared, tmp_path_factory):
    """A run and its export's zip, unpacked in another place."""
    (name, preset), folder = request.param, tmp_path_factory.mktemp("export")
    data = (
        prepared if name == NAMES[0] else prepare(manifest, bundle=name, out=folder / "data", overrides=COARSE).folder
    )
    settings = TINY | {"stage_shrink": [4, 2, 1], "scanners": ["Linac_A"]}
    train(name, data=data, out=folder / "run", preset=preset, overrides=settings)
    (folder / "run" / "models" / "Secret0.log").write_text("Private0")
    result = export(folder / "run", out=folder / "zoo", data=data)
    shutil.unpack_archive(result.archive, folder / "elsewhere")
    return folder / "run", folder / "elsewhere" / name


def check_with_monai(root, tmp_path):
    for config, kind in (("train", "train"), ("inference", "infer")):
        workflow = monai.bundle.ConfigWorkflow(
            str(bundles.config_file(root, config)), logging_file=False, workflow_type=kind
        )
        workflow.initialize()
        assert workflow.check_properties() == []
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    files = {"meta_file": str(root / bundles.METADATA), "config_file": str(bundles.config_file(root, "inference"))}
    monai.bundle.verify_metadata(meta_file=files["meta_file"], filepath=tmp_path / "schema.json")
    monai.bundle.verify_net_in_out(net_id="network_def", **files)
    return files


@pytest.mark.parametrize("name", [*NAMES, "ct_guided"])
def test_stock_bundles_pass_monais_checks(name, tmp_path):
    root = bundles.find_bundle(name)
    check_with_monai(root, tmp_path)
    training, inference = (bundles.read_config(root, config) for config in ("train", "inference"))
    assert all(training[setting] == inference[setting] for setting in training["travels_with_weights"])


@pytest.mark.parametrize("name", [*NAMES, "ct_guided"])
def test_every_overlay_changes_a_setting_that_exists(name):
    root = bundles.find_bundle(name)
    stock = monai.bundle.ConfigParser(bundles.read_config(root, "inference") | bundles.read_config(root, "train"))
    for overlay in bundles.config_files(root).keys() - {"train", "inference"}:
        settings = bundles.read_config(root, overlay)
        settings = {key.strip("+"): value for key, value in settings.items() if f"@{key}" not in json.dumps(settings)}
        assert all(key in stock for key in settings) and any(stock[key] != value for key, value in settings.items())


def test_exports_pass_monais_checks(exported, tmp_path):
    run, root = exported
    files = check_with_monai(root, tmp_path)
    monai.bundle.ckpt_export(filepath=str(tmp_path / "model.ts"), bundle_root=str(root), **files)
    image = torch.rand(1, bundles.read_metadata(root)["network_data_format"]["inputs"]["image"]["num_channels"], 40, 40)
    assert torch.allclose(torch.jit.load(tmp_path / "model.ts")(image), network_of(run).eval()(image), atol=1e-5)
    for folder in (root, run):
        loaded = monai.bundle.load(folder.name, bundle_dir=folder.parent)
        assert all(torch.equal(value, weights(run)[key]) for key, value in loaded.state_dict().items())


def test_an_export_matches_its_run(exported, manifest, tmp_path):
    run, root = exported
    cases = [{"case": name, "cbct": manifest.with_name(f"{name}_cbct.nii")} for name in ("Secret0", "Secret1")]
    write_csv(tmp_path / "two.csv", cases)
    ours, theirs = (convert(tmp_path / "two.csv", bundle=folder, out=tmp_path / folder.name) for folder in exported)
    for first, second in zip(ours, theirs, strict=True):
        assert np.array_equal(voxels(first.folder / "sct.nii.gz"), voxels(second.folder / "sct.nii.gz"))
    network, session = network_of(run).eval(), onnxruntime.InferenceSession(root / "models" / "model.onnx")
    for count, height, width in [(1, 400, 400), (3, 61, 258)]:
        image = 2.5 * torch.rand(count, 2 * network.context_slices + 1, height, width)
        expected = network(image).detach().numpy()
        assert np.abs(session.run(["pred"], {"image": image.numpy()})[0] - expected).max() < 0.001
        assert np.abs(torch.jit.load(root / "models" / "model.ts")(image).detach().numpy() - expected).max() < 0.001


def test_an_export_holds_its_metrics_and_nothing_private(exported):
    run, root = exported
    with zipfile.ZipFile(run.parent / "zoo" / f"{root.name}.zip") as archive:  # Python has since added to `root`.
        files = [root.parent / name for name in archive.namelist()]
    assert {path.name for path in (root / "models").iterdir()} == {"model.pt", "model.ts", "model.onnx"}
    assert {path.suffix for path in (root / "configs").iterdir()} == {".json", ".conf"}
    contents = [path.read_bytes() for path in files]
    with zipfile.ZipFile(root / "models" / "model.ts") as script:
        contents += [script.read(name) for name in script.namelist()]
    for private in ("Secret", "Private", "Linac", str(run.parent), str(Path(cbct2ct.__file__).parent), "site-packages"):
        assert not any(private.encode() in content for content in contents), private
    metrics = bundles.read_metadata(root)["eval_metrics"]
    best = json.loads((run / "training.json").read_text())["best"]
    assert metrics["validation_mae_hu"] == pytest.approx(best["mae_hu"], abs=1e-3)
    _, header, card = (root / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["library_name"] == "monai"
    assert f"{metrics['test_mae_hu']:.1f}" in card and "2 are simulated" in card


def test_large_files_are_listed_for_the_zoo(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr("cbct2ct.workflows.export._LARGE_BYTES", 0)
    assert "needs an address" in cli("export", run, "--out", tmp_path).err
    folder = export(run, out=tmp_path, name="hosted", url="https://example.org/m/").folder
    entry = yaml.safe_load((folder / "large_files.yml").read_text())["large_files"][1]
    assert entry["url"] == "https://example.org/m/models/model.pt"
    assert monai.apps.check_hash(folder / entry["path"], entry["hash_val"], entry["hash_type"])
    assert "exists already" in cli("export", run, "--out", tmp_path).err


def test_unsafe_exports_are_refused_and_leave_nothing(run, prepared, tmp_path, monkeypatch):
    copy, data, out = (
        shutil.copytree(run, tmp_path / "run"),
        shutil.copytree(prepared, tmp_path / "data"),
        tmp_path / "zoo",
    )

    def change(path, **content):
        path.write_text(json.dumps(json.loads(path.read_text()) | content))

    def refused(message, error=InputError, **options):
        with pytest.raises(error, match=message):
            export(copy, out=out, **options)
        assert not list(out.glob("*"))

    refused("must start with a letter", name="../up")
    (data / "Secret4" / "reference_ct.nii.gz").unlink()
    refused("could not be scored", data=data)
    change(data / "datalist.json", testing=json.loads((data / "datalist.json").read_text())["training"])
    refused("has trained or validated on test cases", data=data)
    change(data / "datalist.json", testing=[])
    refused("no test case", data=data)
    monkeypatch.setattr("cbct2ct.publishing.portable._TOLERANCE_HU", -1)
    refused("differs from the network", Cbct2ctError)
    change(copy / "configs" / "train.json", augmentations=[{"_target_": "SaveImaged", "output_dir": "/home/Private0"}])
    refused("could be a path")
    change(copy / "training.json", finished=False)
    refused("not a finished training run")


def test_compare_trains_every_variant_and_prints_four_tables(cli, prepared, tmp_path, monkeypatch):
    command = ["compare", "--data", prepared, "--out", tmp_path, "--preset", "compact", *as_options(TINY)]
    assert "cannot be overridden" in cli(*command, "--loss_weights", "[1,0,0]").err
    result = cli(*command)
    assert result.status == 0 and all(f"Table {number}." in result.out for number in (1, 2, 3, 4))
    assert "2 simulated test cases" in result.out and "| Linac_A | Trained on $Linac_B only |" in result.out
    assert len({path.read_bytes() for path in tmp_path.glob("runs/*/models/model.pt")}) == 8
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "one process" in cli(*command).err
