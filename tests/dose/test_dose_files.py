import numpy as np
import pytest
import SimpleITK as sitk

import dicom_files
import rt_files as rt
from cbct2ct.dose.engine.fluence import directions
from cbct2ct.dose.inputs import read_dose
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.plan import read_plan
from cbct2ct.io.files import File
from dicom_files import item

SLOPES = rt.dose_image(lambda x, y, z: 30 + 0.1 * x + 0.2 * y + 0.3 * z, spacing=(2.0, 2.5, 3.0), centre=(7, -90, 40))


def largest_error_gy(dose):
    return np.abs(sitk.GetArrayFromImage(sitk.Resample(dose.image, SLOPES) - SLOPES)).max()


@pytest.mark.parametrize("position", dicom_files.ORIENTATIONS)
@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("frames", [None, range(16, -1, -1), [0, 2, 4, 5, 6, 7, 8, 10, 12, 14, 16]])
def test_a_dose_is_the_same_however_it_is_stored(tmp_path, position, absolute, frames):
    dataset = rt.dose(dicom_files.as_position(SLOPES, position), frames=frames, absolute=absolute)
    assert largest_error_gy(read_dose(rt.saved(dataset, tmp_path / "dose"))) < 1e-4


def test_beams_are_summed_and_never_added_to_their_plan(tmp_path):
    for number, share in (1, 0.25), (2, 0.75):
        rt.saved(rt.dose(SLOPES * share, name=f"beam{number}", beam=number), tmp_path / f"{number}.dcm")
    rt.saved(rt.dose(SLOPES * 0.25, name="beam1", beam=1), tmp_path / "copy.dcm")
    assert largest_error_gy(read_dose(tmp_path)) < 1e-4 and "sum of 2 beams" in read_dose(tmp_path).checks[0].message
    rt.saved(rt.dose(SLOPES[1:], name="beam3", beam=3), tmp_path / "3.dcm")
    with pytest.raises(InputError, match="grid of its own"):
        read_dose(tmp_path)
    rt.saved(rt.dose(SLOPES), tmp_path / "plan.dcm")
    assert largest_error_gy(read_dose(tmp_path)) < 1e-4
    rt.saved(rt.dose(SLOPES, name="other", plan="other"), tmp_path / "other.dcm")
    with pytest.raises(InputError, match=r"(?s)doses could be meant.*other\.dcm"):
        read_dose(tmp_path)


def two_groups(folder):
    """Beams 1 and 2 twenty times, and beam 3 five times."""
    plan = rt.plan([rt.beam(angle) for angle in (0, 90, 180)])
    shares = list(plan.FractionGroupSequence[0].ReferencedBeamSequence)
    plan.FractionGroupSequence = [
        item(FractionGroupNumber=number, NumberOfFractionsPlanned=count, ReferencedBeamSequence=own)
        for number, count, own in ((1, 20, shares[:2]), (2, 5, shares[2:]))
    ]
    rt.saved(plan, folder / "rp")


def save_parts(folder, parts):
    for number, (summation, group, beam, share) in enumerate(parts):
        dataset = rt.dose(SLOPES * share, name=number, DoseSummationType=summation)
        beams = [item(ReferencedBeamNumber=beam)] if beam else []
        reference = item(ReferencedFractionGroupNumber=group, ReferencedBeamSequence=beams)
        dataset.ReferencedRTPlanSequence[0].ReferencedFractionGroupSequence = [reference] if group else []
        rt.saved(dataset, folder / f"rd{number}")


@pytest.mark.parametrize(
    "parts",
    [
        [("FRACTION", 1, None, 0.8), ("FRACTION", 2, None, 0.2)],
        [("FRACTION_SESSION", 1, None, 0.04), ("FRACTION_SESSION", 2, None, 0.04)],
        [("BEAM_SESSION", 1, 1, 0.03), ("BEAM", 1, 2, 0.2), ("BEAM_SESSION", 2, 3, 0.04)],
        [("FRACTION", 1, None, 0.8), ("BEAM", 1, 1, 0.6), ("BEAM", 2, 3, 0.2)],
        [("PLAN", None, None, 1), ("FRACTION", 1, None, 0.8), ("MULTI_PLAN", None, None, 1.36)],
    ],
)
def test_every_kind_of_part_adds_up_to_the_plans_dose(tmp_path, parts):
    two_groups(tmp_path)
    save_parts(tmp_path, parts)
    assert largest_error_gy(dose := read_dose(tmp_path)) < 1e-4 and not dose.checks


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([("FRACTION", 1, None, 0.8)], "lacks some beams of its plan: beam 3 of fraction group 2"),
        ([("BEAM", 1, 1, 0.6), ("BEAM", 2, 3, 0.2)], "beam 2 of fraction group 1"),
        ([("BEAM", 1, 1, 0.6), ("BEAM", 1, 1, 0.5)], "2 doses could be meant"),
        *(
            ([(summation, 1, 1, 0.5), (summation, 1, 2, 0.5)], f"Dose Summation Type {summation}")
            for summation in (
                "MULTI_PLAN",
                "PLAN_OVERVIEW",
                "CONTROL_POINT",
                "BRACHY",
                "BRACHY_SESSION",
                "RECORD",
                "NEW",
            )
        ),
    ],
)
def test_parts_that_make_no_plans_dose_are_refused_by_name(tmp_path, parts, message):
    two_groups(tmp_path)
    save_parts(tmp_path, parts)
    with pytest.raises(InputError, match=message):
        read_dose(tmp_path)


def test_one_file_is_used_as_it_is_and_says_what_it_is(tmp_path):
    for change, words in (
        ({"DoseSummationType": "FRACTION_SESSION"}, "one session's"),
        ({"DoseType": "EFFECTIVE"}, "EFF"),
    ):
        dose = read_dose(rt.saved(rt.dose(SLOPES, **change), tmp_path / "rd"))
        assert largest_error_gy(dose) < 1e-4 and words in dose.checks[0].message
    save_parts(tmp_path / "no plan", [("BEAM_SESSION", 1, 1, 0.1), ("BEAM_SESSION", 1, 2, 0.1)])
    with pytest.raises(InputError, match="Number of Fractions Planned is not known"):
        read_dose(tmp_path / "no plan")


def test_a_dose_of_dvhs_alone_does_not_hide_the_real_one(tmp_path):
    rt.saved(rt.dose(SLOPES, name="dvh", Rows=None), tmp_path / "dvh")
    rt.saved(rt.dose(SLOPES), tmp_path / "rd")
    assert largest_error_gy(dose := read_dose(tmp_path)) < 1e-4 and not dose.checks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"DoseUnits": "RELATIVE"}, "dose in Gy"),
        ({"DoseType": "ERROR"}, "Dose Type ERROR"),
        ({"PixelSpacing": [0.05, 0.05]}, "past the limit"),
        ({"Rows": None}, "no dose grid"),
        ({"GridFrameOffsetVector": list(range(5, 22))}, "neither at 0"),
        ({"GridFrameOffsetVector": [0, *range(16)]}, "two frames"),
        ({"Rows": 60000, "Columns": 60000}, "past the limit"),
        ({"Rows": 30}, "damaged"),
        ({"Modality": "RTPLAN"}, "not a DICOM dose"),
    ],
)
def test_bad_doses_are_refused(tmp_path, change, message):
    dataset = rt.dose(SLOPES)
    dataset.update(item(**change))
    with pytest.raises(InputError, match=message):
        read_dose(rt.saved(dataset, tmp_path / "dose.dcm"))


def test_a_huge_file_and_an_empty_folder_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no DICOM dose"):
        read_dose(tmp_path)
    monkeypatch.setattr("cbct2ct.checks.limits.MAX_DICOM_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="past the limit"):
        read_dose(rt.saved(rt.dose(SLOPES), tmp_path / "dose.dcm"))


def plan_of(tmp_path, *beams, **options):
    return read_plan(File(str(rt.saved(rt.plan(list(beams), **options), tmp_path / "plan.dcm")), 0))


def test_no_cut_of_a_plan_or_dose_is_read_as_a_smaller_one(tmp_path):
    whole = rt.saved(rt.plan([rt.beam(0), rt.beam(90, leaves=[(-5, 5), (0, 9)])]), tmp_path / "whole").read_bytes()
    dose = rt.saved(rt.dose(SLOPES), tmp_path / "whole").read_bytes()
    for share in np.random.default_rng(0).uniform(0, 1, 60):
        (tmp_path / "cut").write_bytes(dose[: int(share * len(dose))])
        with pytest.raises(InputError):
            read_dose(tmp_path / "cut")
        (tmp_path / "cut").write_bytes(whole[: int(share * len(whole))])
        try:
            plan = read_plan(File(str(tmp_path / "cut"), 0))
        except InputError:
            continue
        assert plan.unmodelled or len(plan.beams) == 2


@pytest.mark.parametrize(
    ("angles", "direction", "expected"),
    [
        ([181, 179], "CW", (181, 539)),
        ([179, 181], "CC", (179, -179)),
        ([350, 0, 10], "CW", (350, 370)),
        ([180, 180], "CW", (180, 540)),
        ([90], "NONE", (90, 90)),
    ],
)
def test_arcs_turn_the_way_that_the_plan_says(tmp_path, angles, direction, expected):
    (beam,) = plan_of(tmp_path, rt.beam(angles, direction=direction), rt.beam(TreatmentDeliveryType="SETUP")).beams
    assert tuple(beam.gantry_deg[[0, -1]]) == expected
    assert sum(one.monitor_units.sum() for one in directions(beam)) == pytest.approx(100)


def test_a_sliding_window_gives_each_place_its_share(tmp_path):
    (beam,) = plan_of(tmp_path, rt.beam(leaves=[(-50, -40), (40, 50)], y=(-10, 30))).beams
    (direction,) = directions(beam)
    fluence, y_mm, x_mm = direction.fluence()
    inside = np.ix_((y_mm > -10) & (y_mm < 30), np.abs(x_mm) < 36)
    assert fluence[inside].mean() == pytest.approx(100 * (1 / 9 + 0.015 * 8 / 9), rel=0.01)
    assert not fluence[y_mm < -10].any() and not fluence[:, np.abs(x_mm) > 40].any()


@pytest.mark.parametrize(
    ("beam", "options", "named"),
    [
        ({"RadiationType": "ELECTRON"}, {}, "beam 1 has the radiation type ELECTRON"),
        ({"WedgeSequence": [item(WedgeNumber=1)]}, {}, "a wedge without a Wedge Angle"),
        ({"WedgeSequence": [item(WedgeNumber=1)] * 2}, {}, "several wedges"),
        ({"PrimaryDosimeterUnit": "MINUTE"}, {}, "in minutes"),
        ({"first": {"CumulativeMetersetWeight": 2}}, {}, "do not rise"),
        ({}, {"RTPlanGeometry": "TREATMENT_DEVICE"}, "TREATMENT_DEVICE"),
        ({"BlockSequence": [item(BlockNumber=1)]}, {}, "a block"),
        ({"first": {"TableTopPitchAngle": 3.0}}, {}, "tilted couch"),
        ({"first": {"IsocenterPosition": None}}, {}, "no energy or isocentre"),
        ({"BeamLimitingDeviceSequence": [item(RTBeamLimitingDeviceType="IRIS")]}, {}, "the type IRIS"),
        ({"BeamLimitingDeviceSequence": []}, {}, "no jaws"),
        ({"TreatmentDeliveryType": "SETUP"}, {}, "no treatment beams"),
        ({}, {"position": "HFDR"}, "position HFDR"),
        ({}, {"units": 0}, "no monitor units"),
        ({}, {"IonBeamSequence": [item(BeamNumber=1)]}, "proton"),
    ],
)
def test_what_the_engine_lacks_is_named(tmp_path, beam, options, named):
    plan = plan_of(tmp_path, rt.beam(**beam), **options)
    assert named in plan.unmodelled and not plan.beams


@pytest.mark.parametrize(
    ("later", "named"), [({"IsocenterPosition": [0, 0, 9]}, "helical"), ({"NominalBeamEnergy": 10}, "energy")]
)
def test_a_beam_that_travels_or_changes_its_energy_is_named(tmp_path, later, named):
    beam = rt.beam()
    beam.ControlPointSequence[1].update(item(**later))
    assert named in plan_of(tmp_path, beam).unmodelled


def test_a_field_of_no_monitor_units_is_left_out(tmp_path):
    plan = rt.plan([rt.beam(0), rt.beam(90, RadiationType="")])
    plan.FractionGroupSequence[0].ReferencedBeamSequence[1].BeamMeterset = 0
    assert [beam.number for beam in read_plan(File(str(rt.saved(plan, tmp_path / "rp")), 0)).beams] == [1]


def with_enhanced_devices(beam, *, angle_deg=0, code="130331", offset_mm=(0, 0)):
    """The beam's leaves alone, as Ethos writes them."""
    boundaries = item(ParallelRTBeamDelimiterBoundaries=[float(mm) for mm in rt.LEAF_BOUNDARIES_MM])
    device = item(DeviceIndex=1, DeviceTypeCodeSequence=[item(CodeValue=code)], BeamModifierOrientationAngle=angle_deg)
    device.ParallelRTBeamDelimiterDeviceSequence = [boundaries]
    del beam.BeamLimitingDeviceSequence
    beam.EnhancedRTBeamLimitingDeviceSequence = [device]
    for point in beam.ControlPointSequence:
        positions = [float(mm) for mm in point.BeamLimitingDevicePositionSequence[-1].LeafJawPositions]
        del point.BeamLimitingDevicePositionSequence
        opening = item(ReferencedDeviceIndex=1, ParallelRTBeamDelimiterPositions=positions)
        opening.RTBeamLimitingDeviceOffset = list(offset_mm)
        point.EnhancedRTBeamLimitingOpeningSequence = [opening]
    return beam


def test_leaves_in_the_enhanced_sequences_give_the_same_fluence(tmp_path):
    def beam(**options):
        ragged = [(np.linspace(-40, 0, 40), 10), (5, np.linspace(20, 60, 40))]
        return rt.beam(leaves=ragged, x=(-210, 210), y=(-210, 210), **options)

    def fluence(one):
        return next(directions(*plan_of(tmp_path, one).beams)).fluence().units

    plain = fluence(beam())
    assert plain.max() > 50 and fluence(with_enhanced_devices(beam())) == pytest.approx(plain)
    # Turned from X towards Y, and the rows are Y.
    assert fluence(with_enhanced_devices(beam(), angle_deg=90)) == pytest.approx(np.rot90(plain, -1), abs=1e-3)
    for options, named in (
        ({"angle_deg": 45}, "45 deg"),
        ({"code": "130332"}, "circular"),
        ({"offset_mm": (3, 0)}, "Offset"),
    ):
        assert named in plan_of(tmp_path, with_enhanced_devices(beam(), **options)).unmodelled


def test_a_beam_without_a_meterset_counts_if_it_has_a_dose(tmp_path):
    plan = rt.plan([rt.beam(0), rt.beam(90)])
    del plan.FractionGroupSequence[0].ReferencedBeamSequence[1].BeamMeterset
    rt.saved(plan, tmp_path / "rp")
    for beam in (1, 2):
        rt.saved(rt.dose(SLOPES * 0.5, name=f"beam{beam}", beam=beam), tmp_path / f"{beam}.dcm")
    assert largest_error_gy(read_dose(tmp_path)) < 1e-4
