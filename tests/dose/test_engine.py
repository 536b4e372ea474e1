from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import rt_files as rt
from cbct2ct.core.radiotherapy import Structure, Treatment
from cbct2ct.dose.engine.kernel import beam_quality
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.day import TreatmentDay, estimate_dose, overrides_in_use, place_plan
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.files import File
from structure_files import ellipse


@pytest.fixture
def beams(tmp_path):
    return lambda *given, **options: (
        read_plan(File(str(rt.saved(rt.plan(list(given), **options), tmp_path / "rp")), 0)).beams
    )


def volume(function, spacing_mm=4.0):
    return rt.dose_image(function, size=(round(320 / spacing_mm),) * 3, spacing=(spacing_mm,) * 3)


def at(dose, *point_mm):
    return dose.EvaluateAtPhysicalPoint([float(mm) for mm in point_mm])


@pytest.mark.parametrize(("energy", "ratio"), [(6, 0.67), (10, 0.738), (18, 0.78)])
def test_a_reference_field_in_water_has_its_beams_quality(beams, energy, ratio):
    field = beams(rt.beam(x=(-50, 50), y=(-50, 50), first={"NominalBeamEnergy": energy}))
    waters = [rt.dose_image(lambda x, y, z, d=d: y > -d, size=(70, 120, 70), spacing=(4, 4, 4)) for d in (16, 100, 200)]
    shallow, ten, twenty = calculate_doses(field, waters, rt.dose_image(lambda *_: 0, size=(61, 3, 3)))
    assert at(twenty, 0, 0, 0) / at(ten, 0, 0, 0) == pytest.approx(ratio, abs=0.012)
    assert at(ten, 50, 0, 0) / at(ten, 0, 0, 0) == pytest.approx(0.52, abs=0.05)
    assert at(shallow, 0, 0, 0) == pytest.approx(1, abs=0.015) if energy == 6 else at(shallow, 0, 0, 0) < 0.99


@pytest.mark.parametrize(
    ("position", "gantry", "couch", "collimator", "source", "jaw_x", "jaw_y"),
    [
        ("HFS", 0, 0, 0, "A", "L", "S"),
        ("HFS", 90, 0, 0, "L", "P", "S"),
        ("HFS", 0, 0, 90, "A", "S", "R"),
        ("HFS", 90, 270, 0, "S", "P", "R"),
        ("HFS", 90, 90, 0, "I", "P", "L"),
        ("FFS", 90, 0, 0, "R", "P", "I"),
        ("HFP", 0, 0, 0, "P", "R", "S"),
        ("FFP", 270, 0, 0, "R", "P", "I"),
    ],
)
def test_beams_come_from_where_iec_61217_says(beams, position, gantry, couch, collimator, source, jaw_x, jaw_y):
    towards = dict(zip("LPSRAI", [*np.eye(3), *-np.eye(3)], strict=True))
    angles = {"PatientSupportAngle": couch, "BeamLimitingDeviceAngle": collimator}
    field = beams(rt.beam(gantry, isocentre=(5, 6, 7), x=(30, 60), y=(5, 25), first=angles), position=position)
    (dose,) = calculate_doses(field, [volume(lambda *_: 1, 8.0)], volume(lambda *_: 0, 5.0))
    centre = np.array([5, 6, 7]) + 45 * towards[jaw_x] + 15 * towards[jaw_y]
    assert at(dose, *centre + 60 * towards[source]) > 1.8 * at(dose, *centre - 60 * towards[source]) > 0.3
    assert at(dose, *centre) > 10 * max(
        at(dose, *centre - 90 * towards[jaw_x]), at(dose, *centre - 35 * towards[jaw_y])
    )


def test_an_arc_round_a_cylinder_is_round_and_gives_the_centre_a_fixed_beams_dose(beams):
    water, grid = volume(lambda x, y, z: np.hypot(x, y) < 100), rt.dose_image(lambda *_: 0, size=(81, 81, 3))
    (fixed,), (arc,) = (
        calculate_doses(beams(one), [water], grid) for one in (rt.beam(), rt.beam([180, 180], direction="CW"))
    )
    assert at(arc, 0, 0, 0) == pytest.approx(at(fixed, 0, 0, 0), rel=0.01)
    assert np.ptp([at(arc, 60 * np.cos(a), 60 * np.sin(a), 0) for a in range(7)]) < 0.02 * at(arc, 0, 0, 0)


def cylinder(radius_mm, kind, density=None, number=1, centre=(0, 0)):
    contours = tuple(ellipse(z, radius_mm, centre=centre) for z in range(-100, 101, 10))
    return Structure(kind, number, kind, None, None, contours, {} if density is None else {"REL_ELEC_DENSITY": density})


def patient(radius_mm, core_hu=0):
    return volume(
        lambda x, y, z: np.select([np.hypot(x, y + 50) < 20, np.hypot(x, y) < radius_mm], [core_hu, 0], -1000), 2.0
    )


def ratio_at_isocentre(field, ct, sct, structures=(), shift_mm=(0, 0, 0)):
    """The planned dose is of another engine, as far as the estimate can tell."""
    planned, same = volume(lambda x, y, z: 50 * np.exp(-(x**2 + z**2) / 3000 - y / 200), 8.0), sitk.Transform()
    day = TreatmentDay(sct, sitk.TranslationTransform(3, shift_mm), same, same)
    return at(estimate_dose(planned, field, structures, ct, day).dose, 0, 0, 0) / at(planned, 0, 0, 0)


def test_the_estimate_follows_weight_loss_and_set_up_error_and_nothing_else(beams):
    field, ct = beams(rt.beam()), patient(100)
    assert ratio_at_isocentre(field, ct, ct) == pytest.approx(1, abs=1e-5)
    thinner, lower = ratio_at_isocentre(field, ct, patient(90)), ratio_at_isocentre(field, ct, ct, shift_mm=(0, 10, 0))
    assert thinner == pytest.approx(1.037, abs=0.007) == lower  # About 3.7% a centimetre at 6 MV.


def test_overrides_hold_on_both_days(beams):
    field, contrast, core = beams(rt.beam()), patient(100, core_hu=1000), cylinder(24, "ORGAN", 1.0, centre=(0, -50))
    assert ratio_at_isocentre(field, contrast, patient(100)) > 1.06
    assert ratio_at_isocentre(field, contrast, patient(100), [core]) == pytest.approx(1, abs=0.002)
    water = [cylinder(100, "EXTERNAL", 1.0), cylinder(10, "SUPPORT", 2.0, centre=(0, -120))]
    assert ratio_at_isocentre(field, contrast, patient(90, core_hu=-900), water) == pytest.approx(1.037, abs=0.012)


def test_a_bolus_counts_only_if_all_beams_use_it(beams):
    (beam,), bolus = beams(rt.beam()), cylinder(5, "BOLUS", 1.0, number=7)
    with_bolus = replace(beam, boluses=frozenset([7]))
    assert overrides_in_use([bolus], [beam]) == [] and overrides_in_use([bolus], [with_bolus]) == [bolus]
    for structures, some in ([bolus], [beam, with_bolus]), ([], [with_bolus]):
        with pytest.raises(InputError, match="bolus"):
            overrides_in_use(structures, some)


def test_energies_beyond_the_model_and_impossible_places_are_refused(beams):
    with pytest.raises(InputError, match="15 MV FFF"):
        beam_quality(15, unflattened=True)
    with pytest.raises(InputError, match="several isocentres"):
        place_plan(
            Treatment(beams(rt.beam(), rt.beam(isocentre=(0, 0, 90))), None, "given", np.zeros(3)), sitk.Transform()
        )
    with pytest.raises(InputError, match="cannot be how"):
        place_plan(
            Treatment(beams(rt.beam()), None, "shared_frame", np.eye(4)), sitk.TranslationTransform(3, (0, 0, 200))
        )
