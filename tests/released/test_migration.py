"""The one migration of configs, and records of every earlier format."""

import json
import re
import shutil
from pathlib import Path
from pydoc import locate

import pytest
import yaml
from monai.bundle import ConfigParser

import cbct2ct
from cbct2ct.store import bundles, migration
from cbct2ct.store.datalist import Datalist
from cbct2ct.store.evaluations import DoseComparisonRecord, EvaluationRecord
from cbct2ct.store.results import ConversionResult, PreparedCase
from cbct2ct.store.runs import TrainingRecord
from forked import run_forked
from small_jobs import voxels, weights

RECORDS = (ConversionResult, PreparedCase, Datalist, TrainingRecord, EvaluationRecord, DoseComparisonRecord)
# The shipped weights' own recipe. A stored bundle keeps the one that it was trained by.
CHANGED_SINCE = {"ct_guided": {"network_def", "change_weight", "planning_transforms", "patch_size", "loss", "train"}}
# These do more than they did: they take settings from the prepared data, and turn 3D patches about the right axis.
WIDENED = {"initialize", "augmentations"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for archive in Path(__file__).parent.glob("*.zip"):
        shutil.unpack_archive(archive, folder / archive.stem)
    return folder


@pytest.mark.parametrize("name", bundles.stock_bundles())
def test_the_stock_configs_of_0_2_0_migrate_to_todays(stored, name):
    today = bundles.config_files(bundles.find_bundle(name))
    for config, path in bundles.config_files(stored / "0.2.0" / "stock" / name).items():
        now = yaml.safe_load(today[config].read_bytes())
        then = migration.migrated(yaml.safe_load(path.read_bytes()))
        assert now == migration.migrated(now) and then.keys() <= now.keys(), config
        assert {key for key in then if then[key] != now[key]} <= WIDENED | CHANGED_SINCE.get(name, set()), config


def test_every_stored_target_is_found_once_it_is_migrated(stored):
    paths = [path for path in stored.glob("**/configs/*") if path.suffix in (".json", ".yaml")]
    text = json.dumps([bundles.read_config_file(path) for path in paths])
    targets = set(re.findall(r'"_target_": "(cbct2ct[\w.]+)"', text))
    assert len(targets) > 50 and [target for target in targets if not locate(target)] == []


def test_every_stored_run_and_export_can_be_exported(stored, tmp_path):
    roots = [path.parents[1] for path in stored.rglob("models/model.pt")]
    finished = [root for root in roots if not (record := TrainingRecord.find(root)) or record.finished]
    assert len(finished) > 3
    for number, root in enumerate(finished):
        folder = cbct2ct.export(root, out=tmp_path, name=f"number{number}").folder
        assert weights(folder).keys() == weights(root).keys()
        assert '"cbct2ct.' not in (folder / "configs" / "inference.json").read_text()


def test_no_earlier_name_is_kept_as_an_alias():
    """`explain_errors` is the first step of every earlier config, and is what now migrates it under plain MONAI."""
    assert [name for name in migration._RENAMED if locate(f"cbct2ct.{name}")] == ["training.explain_errors"]


def test_an_overlay_with_earlier_names_still_applies(stored, tmp_path):
    steps = yaml.safe_load((stored / "0.2.0/stock/cervical_pelvis/configs/train.yaml").read_bytes())["grid_transforms"]
    assert "Keepd" in json.dumps(steps)
    (tmp_path / "mine.json").write_text(json.dumps({"grid_transforms": steps, "pixel_mm": 6.0, "crop_size": [64, 64]}))
    options = {"bundle": "cervical_pelvis", "out": tmp_path / "out", "overlays": [tmp_path / "mine.json"]}
    cbct2ct.prepare(stored / "0.2.0" / "pairs", **options).raise_failures()
    assert voxels(tmp_path / "out/train/ct.nii") == pytest.approx(voxels(stored / "0.2.0/prepared/train/ct.nii"))
    files = [str(bundles.config_file(bundles.find_bundle("cervical_pelvis"), "train")), str(tmp_path / "mine.json")]
    paths = "--source", stored / "0.2.0" / "pairs", "--dataset_dir", tmp_path / "monai"
    run_forked("monai.bundle", "run", "prepare", "--config_file", repr(files), *paths)
    assert voxels(tmp_path / "monai/train/ct.nii") == pytest.approx(voxels(tmp_path / "out/train/ct.nii"))


@pytest.mark.parametrize("kind", RECORDS)
def test_every_stored_record_opens_whole(stored, kind, tmp_path):
    paths = list(stored.rglob(kind.FILE))
    assert paths
    for path in paths:
        then, record = json.loads(path.read_text()), kind.read(path.parent)
        record.write(tmp_path)
        now = json.loads((tmp_path / kind.FILE).read_text())
        assert now["format_version"] == kind.FORMAT_VERSION and kind.read(tmp_path) == record
        for key in then.keys() - {"format_version", "checks", "settings"}:
            assert now.get(key) == then[key], (path, key)
        said = [(check["name"], check["verdict"], check["message"]) for check in now.get("checks", [])]
        assert all((check["name"], check["verdict"], check["message"]) in said for check in then.get("checks", []))


def test_an_earlier_note_becomes_a_check(stored):
    record = ConversionResult.read(stored / "0.2.0" / "converted" / "val")
    (note,) = (check for check in record.checks if check.note)
    assert "shifted by" in note.message and record.notes == [note.message]


@pytest.mark.parametrize("kind", RECORDS)
def test_a_damaged_or_newer_record_is_refused(stored, kind, tmp_path):
    content = json.loads(next(stored.rglob(kind.FILE)).read_text())
    for text, message in [
        (json.dumps(content | {"format_version": 99}), "format version 99"),
        (json.dumps(dict.fromkeys(content, 1)), "is damaged"),
        (json.dumps(content)[:40], "is damaged"),
        ("{}", "not written by cbct2ct"),
        ("[]", "not written by cbct2ct"),
    ]:
        (tmp_path / kind.FILE).write_text(text)
        with pytest.raises(cbct2ct.InputError, match=message):
            kind.read(tmp_path)


def test_a_plain_config_parser_builds_an_earlier_export_once_it_is_initialised(stored):
    parser = ConfigParser()
    parser.read_config(stored / "0.2.0/zoo/cervical_pelvis/configs/inference.json")
    parser.get_parsed_content("initialize")
    result = parser.get_parsed_content("preprocessing")({"image": stored / "0.2.0/pairs/test_cbct.nii.gz"})
    assert {"full_image", "fov_mask"} <= result.keys()
