"""What every transform of ours keeps to. Each is tried on the very data that a stock chain hands it."""

import copy
import inspect
import pickle
import re

import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform

import rt_files as rt
from cbct2ct import transforms
from cbct2ct.launch import BundleConfig
from cbct2ct.store.bundles import find_bundle
from cbct2ct.transforms.keys import CaseData, CaseTransform
from clinic_export import Export
from small_jobs import COARSE

PLAIN = ("checks", "facts")
NAMES = sorted(name for name in vars(transforms) if re.fullmatch(r"[A-Z]\w+d", name))


@pytest.fixture(scope="module")
def calls(tmp_path_factory, manifest, identity):
    """By the name of its class: a transform, what it was given, and what it gave."""
    export, found = Export(tmp_path_factory.mktemp("export")), {}
    rt.saved(export.registration(), export.folder / "rt" / "reg")

    def through(chain, data):
        for step in chain.transforms:
            given, data = data, step(data)
            found.setdefault(type(step).__name__, (step, given, data))
        return data

    for root, settings in (find_bundle("ct_guided"), {"dose": True}), (identity, {}):
        with BundleConfig(root, "inference", dataset_dir=export.folder, **settings).parsed() as parser:
            converter = parser.get_parsed_content("evaluator")
            data = through(converter.dataset.transform, converter.dataset.data[0])
            pred = converter.inferer(data["image"].as_tensor()[None], converter.load_network())[0].detach()
            through(converter.postprocessing, data | {"pred": MetaTensor(pred, affine=data["image"].affine)})
    for name, source in {"cervical_pelvis": export.folder, "ct_guided": manifest}.items():
        with BundleConfig(find_bundle(name), "train", overrides=COARSE, source=source).parsed() as parser:
            dataset = parser.get_parsed_content("preparation::dataset")
            through(dataset.transform, dataset.data[0])
    return found


def rebuilt(step, **changes):
    step = copy.copy(step)
    vars(step).update(changes)
    return step


def same(first, second):
    if isinstance(first, MetaTensor):
        return torch.equal(first.as_tensor(), second.as_tensor()) and torch.equal(first.affine, second.affine)
    return first == second


def snapshot(data):
    return {key: copy.deepcopy(one) for key, one in data.items() if isinstance(one, MetaTensor) or key in PLAIN}


def test_every_transform_is_offered_and_used_by_a_stock_bundle(calls):
    def descendants(kind):
        return {name for child in kind.__subclasses__() for name in (child.__name__, *descendants(child))}

    assert descendants(CaseTransform) == set(NAMES) <= calls.keys() and len(NAMES) > 20


@pytest.mark.parametrize("name", NAMES)
class TestEveryTransform:
    def test_is_a_map_transform_that_takes_keys(self, name):
        kind = getattr(transforms, name)
        parameters = inspect.signature(kind.__init__).parameters
        assert issubclass(kind, MapTransform) and kind.__doc__
        assert list(parameters)[1] == "keys" and parameters["allow_missing_keys"].default is False

    def test_refuses_a_missing_key_unless_it_is_allowed(self, name, calls):
        step, given, _ = calls[name]
        with pytest.raises(KeyError, match="absent"):
            rebuilt(step, keys=("absent",), allow_missing_keys=False)(given)
        passed = rebuilt(step, keys=("absent",), allow_missing_keys=True)(given)
        assert passed.keys() == given.keys() and all(passed[key] is given[key] for key in given)

    def test_leaves_its_input_alone_and_repeats_itself(self, name, calls):
        step, given, result = calls[name]
        before, keys = snapshot(given), list(given)
        again = step(given)
        assert list(given) == keys and all(same(value, given[key]) for key, value in before.items())
        assert all(same(value, again[key]) for key, value in snapshot(result).items())

    def test_works_on_the_key_that_it_is_given(self, name, calls):
        step, given, _ = calls[name]
        key = step.keys[0]
        usual = rebuilt(step, keys=(key,))(given)
        kept = {other: value for other, value in given.items() if other != key}
        renamed = rebuilt(step, keys=("mine",))(kept | {"mine": given[key]})
        for made, value in snapshot(usual).items():
            if made not in PLAIN and usual[made] is not given.get(made):
                assert same(value, renamed.get(made.replace(key, "mine"), renamed.get(made))), made
        assert [check.verdict for check in renamed["checks"]] == [check.verdict for check in usual["checks"]]

    def test_keeps_what_it_was_given_and_adds_only_listed_keys(self, name, calls):
        _, given, result = calls[name]
        assert given.keys() <= result.keys() and result["checks"][: len(given["checks"])] == given["checks"]
        for key in result.keys() - given.keys():
            assert re.sub("^(full|cbct_frame)_", "", key) in CaseData.__annotations__

    def test_gives_images_as_meta_tensors(self, name, calls):
        for value in calls[name][2].values():
            assert not isinstance(value, sitk.Image) and isinstance(value, MetaTensor) == torch.is_tensor(value)
            assert not isinstance(value, MetaTensor) or (value.ndim == 4 and value.affine.shape == (4, 4))

    def test_can_be_sent_to_a_worker(self, name, calls):
        step = calls[name][0]
        assert pickle.loads(pickle.dumps(step)).keys == step.keys
