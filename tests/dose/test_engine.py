from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import rt_files as rt
from cbct2ct.core.memory import PlanMemory
from cbct2ct.core.radiotherapy import Structure, Treatment
from cbct2ct.dose.engine.fluence import views
from cbct2ct.dose.engine.kernel import beam_quality
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.day import estimate_dose, place_plan
from cbct2ct.dose.estimate.densities import TreatmentDay, density_grid, overrides_in_use, planned_density
from cbct2ct.dose.motion import Motion
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.files import File
from dicom_files import item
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


@pytest.mark.parametrize("couch", [0, 20])
def test_arcs_that_share_their_rays_give_the_sum_of_their_own_doses(beams, couch):
    def arc(angles, direction, collimator, couch=0):
        first = {"BeamLimitingDeviceAngle": collimator, "PatientSupportAngle": couch}
        return rt.beam(angles, direction=direction, x=(0, 45), y=(-10, 30), first=first)

    arcs = beams(arc([340, 20], "CW", 30), arc([20, 340], "CC", 285, couch))
    water, grid = volume(lambda x, y, z: np.hypot(x, y) < 100, 8.0), rt.dose_image(lambda *_: 0, size=(61, 3, 41))
    together, *apart = (np.array(calculate_doses(some, [water], grid)[0]) for some in (arcs, arcs[:1], arcs[1:]))
    assert len(views(arcs)) == (20 if couch else 10) and np.abs(together - sum(apart)).max() < 0.03 * together.max()


def test_fixed_beams_that_lie_close_keep_their_own_angles(beams):
    assert len(views(beams(rt.beam(0), rt.beam(3), rt.beam(3)))) == 2


def cylinder(radius_mm, kind, density=None, number=1, centre=(0, 0)):
    contours = tuple(ellipse(z, radius_mm, centre=centre) for z in range(-100, 101, 10))
    return Structure(kind, number, kind, None, None, contours, {} if density is None else {"REL_ELEC_DENSITY": density})


def patient(radius_mm, core_hu=0):
    return volume(
        lambda x, y, z: np.select([np.hypot(x, y + 50) < 20, np.hypot(x, y) < radius_mm], [core_hu, 0], -1000), 2.0
    )


def estimate(field, ct, sct, structures=(), shift_mm=(0, 0, 0), **day):
    """The planned dose is of another engine, as far as the estimate can tell."""
    planned, same = volume(lambda x, y, z: 50 * np.exp(-(x**2 + z**2) / 3000 - y / 200), 8.0), sitk.Transform()
    day = TreatmentDay(sct, sitk.TranslationTransform(3, shift_mm), Motion(same, same), **day)
    found = estimate_dose(planned, field, structures, ct, day)
    return at(found.dose, 0, 0, 0) / at(planned, 0, 0, 0), {check.name: check.verdict for check in found.checks}


def ratio_at_isocentre(*arguments, **options):
    return estimate(*arguments, **options)[0]


def test_the_estimate_follows_weight_loss_and_set_up_error_and_nothing_else(beams):
    field, ct = beams(rt.beam()), patient(100)
    assert ratio_at_isocentre(field, ct, ct) == pytest.approx(1, abs=1e-5)
    thinner, lower = ratio_at_isocentre(field, ct, patient(90)), ratio_at_isocentre(field, ct, ct, shift_mm=(0, 10, 0))
    assert thinner == pytest.approx(1.037, abs=0.007) == lower  # About 3.7% a centimetre at 6 MV.


def test_a_plans_own_dose_is_kept_for_its_next_fraction_and_for_no_other_plan(beams):
    memory, ct, same = PlanMemory(), patient(100), sitk.Transform()
    planned = volume(lambda x, y, z: 50 * np.exp(-(x**2 + z**2) / 3000 - y / 200), 8.0)
    for angle, radius_mm, is_known in (0, 95, False), (0, 90, True), (90, 90, False), (0, 90, False):
        field, day = beams(rt.beam(angle)), TreatmentDay(patient(radius_mm), same, Motion(same, same))
        known = memory.of("dose", planned, field, ())
        assert bool(known) == is_known
        kept, fresh = (estimate_dose(planned, field, (), ct, day, one).dose for one in (known, None))
        assert np.array_equal(kept, fresh)
    assert not memory.of("dose", planned * 1.01, field, ())


def test_overrides_hold_on_both_days(beams):
    field, contrast, core = beams(rt.beam()), patient(100, core_hu=1000), cylinder(24, "ORGAN", 1.0, centre=(0, -50))
    assert ratio_at_isocentre(field, contrast, patient(100)) > 1.06
    assert ratio_at_isocentre(field, contrast, patient(100), [core]) == pytest.approx(1, abs=0.002)
    water = [cylinder(100, "EXTERNAL", 1.0), cylinder(10, "SUPPORT", 2.0, centre=(0, -120))]
    assert ratio_at_isocentre(field, contrast, patient(90, core_hu=-900), water) == pytest.approx(1.037, abs=0.012)


def test_a_bolus_counts_for_its_own_beams_and_only_if_the_cbct_shows_it(beams):
    slab = tuple(np.array([(-50, -120, z), (50, -120, z), (50, -100, z), (-50, -100, z)]) for z in range(-100, 101, 10))
    bolus, bare = replace(cylinder(1, "BOLUS", 1.0, number=7), contours_mm=slab), patient(100)
    covered = sitk.Maximum(bare, volume(lambda x, y, z: 1000 * ((abs(x) < 50) & (abs(y + 110) < 10)) - 1000, 2.0))
    (plain,) = beams(rt.beam())
    worn = replace(plain, boluses=frozenset([7]))
    for field, sct, ratio, checks in [
        ([worn], covered, 1, {}),
        ([worn, plain], covered, 1, {}),
        ([worn], bare, 1.075, {"overrides": "warn"}),  # 20 mm less water.
        ([worn, plain], bare, 1.036, {"overrides": "warn"}),
        ([plain], bare, 1, {}),
    ]:
        assert estimate(field, bare, sct, [bolus]) == (pytest.approx(ratio, abs=0.012), checks)
    with pytest.raises(InputError, match="bolus, structure number 7, has no contours"):
        overrides_in_use([], [worn])


def test_an_override_that_hides_a_change_is_a_finding(beams):
    core = [cylinder(20, "ORGAN", 1.0, centre=(0, -50))]
    assert estimate(beams(rt.beam()), patient(100), patient(100, core_hu=-1000), core)[1] == {"overrides": "warn"}
    assert estimate(beams(rt.beam()), patient(100, core_hu=-1000), patient(100), core)[1] == {}


@pytest.mark.parametrize("order", [1, -1])
def test_a_couchs_core_wins_over_its_shell(order):
    couch = [cylinder(15, "SUPPORT", 0.7, centre=(0, 130)), cylinder(13, "SUPPORT", 0.05, number=2, centre=(0, 130))]
    overrides = overrides_in_use(couch[::order], [])
    density = planned_density(patient(100), overrides, density_grid(patient(100), overrides))
    water_mm = sum(at(density, 0, y, 0) for y in np.arange(108.5, 152))
    assert water_mm == pytest.approx(4 * 0.7 + 26 * 0.05, abs=0.6)


@pytest.mark.parametrize(("x_mm", "verdict"), [(0, "fail"), (52, "warn"), (90, "pass")])
def test_a_beam_through_what_neither_scan_shows_fails(beams, x_mm, verdict):
    no_data = volume(lambda x, y, z: np.hypot(x - x_mm, y) < 6, 2.0) > 0
    assert estimate(beams(rt.beam()), patient(100), patient(100), no_data=no_data)[1] == {"dose_in_no_data": verdict}


@pytest.mark.parametrize("kind", ["STANDARD", "MOTORIZED", "DYNAMIC"])
@pytest.mark.parametrize(("orientation", "thin_end"), [(0, (0, 0, 1)), (90, (-1, 0, 0)), (180, (0, 0, -1))])
def test_a_wedge_tilts_the_isodoses_by_its_angle_towards_its_thin_end(beams, kind, orientation, thin_end):
    wedge = item(WedgeType=kind, WedgeAngle=45, WedgeOrientation=orientation)
    field = beams(rt.beam(x=(-60, 60), y=(-60, 60), WedgeSequence=[wedge]))
    (dose,) = calculate_doses(
        field, [volume(lambda x, y, z: y > -100, 5.0)], rt.dose_image(lambda *_: 0, size=(25,) * 3)
    )
    across, down = (at(dose, *way) - at(dose, *-way) for way in 15 * np.array([thin_end, (0, -1, 0)]))
    assert np.degrees(np.arctan2(across, down)) == pytest.approx(45, abs=5)


def test_energies_beyond_the_model_and_impossible_places_are_refused(beams):
    with pytest.raises(InputError, match="15 MV FFF"):
        beam_quality(15, unflattened=True)
    with pytest.raises(InputError, match="several isocentres"):
        place_plan(
            Treatment(beams(rt.beam(), rt.beam(isocentre=(0, 0, 90))), None, "given", np.zeros(3)), sitk.Transform()
        )
    with pytest.raises(InputError, match="is hardly how"):
        place_plan(
            Treatment(beams(rt.beam()), None, "shared_frame", np.eye(4)), sitk.TranslationTransform(3, (0, 0, 200))
        )
