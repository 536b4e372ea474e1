"""Clinical goals, as they are typed in a site file or a spreadsheet."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbct2ct.core.goals import Criteria, parse_goal
from cbct2ct.errors import InputError
from cbct2ct.io.site import read_site

GOALS = ["Rectum V60Gy < 35%", "CTV D98 > 95%", "Spinal cord D0.03cc < 45Gy"]


def meaning(goal):
    return goal.structure, goal.figure, goal.at, goal.at_unit, goal.at_most, goal.limit, goal.unit, goal.of_gy


@pytest.mark.parametrize(
    ("spellings", "meant"),
    [
        (
            ["Rectum V60Gy < 35%", "Rectum: v60 <= 35 %", "Rectum\xa0V6000cGy[%] ≤ 35"],
            ("Rectum", "v", 60, "Gy", True, 35, "%", None),
        ),
        (["CTV 1 D98 > 95%", "CTV 1 D98% ≥ 95,0%"], ("CTV 1", "d", 98, "%", False, 95, "%", None)),
        (["Cord D0.03cc < 45Gy", "Cord D 0,03 cm3<4500 cGy"], ("Cord", "d", 0.03, "cc", True, 45, "Gy", None)),
        (
            ["Parotid L Dmean < 26Gy", "Parotid L mean dose < 26 Gy"],
            ("Parotid L", "dmean", 0, "%", True, 26, "Gy", None),
        ),
        (["PTV V95% > 98% of 54Gy"], ("PTV", "v", 95, "%", False, 98, "%", 54)),
        (["Bowel V45Gy < 195cc"], ("Bowel", "v", 45, "Gy", True, 195, "cc", None)),
    ],
)
def test_each_spelling_has_one_meaning(spellings, meant):
    assert [meaning(parse_goal(text)) for text in spellings] == [meant] * len(spellings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("PTV V95 > 98%", "V95Gy or V95%"),
        ("PTV V107 < 2%", "V107Gy or V107%"),
        ("Cord Dmax < 45", "needs its dose in Gy"),
        ("Cord D2Gy < 45Gy", "needs its dose in Gy"),
        ("Cord Dmax < 4500Gy", "cannot be meant"),
        ("Lung V20Gy < 135%", "cannot be meant"),
        ("Cord Dmax < 4,500 cGy", "thousands"),
        ("Rectum V6.000cGy < 9%", "thousands"),
        ("Dmean < 26Gy", "not a goal"),
        ("Cord Dmax = 45Gy", "not a goal"),
        ("a" * 300 + " Dmax < 4Gy", "not a goal"),
    ],
)
def test_what_is_unclear_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_goal(text)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"A dv<>%.,:[]", "Gy", "cc", "mean", "60", "0", " of "]), max_size=14).map("".join))
def test_any_text_is_a_goal_that_reads_back_the_same_or_a_clear_error(text):
    for line in (text, f"Cord D{text}", f"Cord V60Gy<{text}"):
        try:
            goal = parse_goal(line)
        except InputError:
            continue
        assert meaning(parse_goal(str(goal))) == meaning(goal)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(GOALS),
        "\ufeffProstate, 60 Gy in 20\n\ngoal\n" + "\r\n".join(GOALS) + "\n,,\n# Agreed in March",
        "Our goals\nSTRUCTURE;Clinical goal;Priority\nRectum;V60Gy < 35%;1\n;;\nCTV;D98 > 95%;1\nSpinal cord;D0,03cc "
        "< 45Gy;2",
        "Unit,Value,Operator,Metric,ROI\n%,35,<,V60Gy,Rectum\n%,95,>,D98,CTV\nGy,45,<,D0.03cc,Spinal cord",
        'Rectum,V60Gy,<,35%\nCTV\tD98 > 95%\n"Spinal cord","D0,03cc < 45Gy"',
    ],
)
def test_a_table_gives_the_same_goals_however_it_is_saved(tmp_path, text):
    (tmp_path / "goals.csv").write_text(text, "utf-8", newline="")
    assert [*map(meaning, read_site(None, tmp_path / "goals.csv").goals)] == [meaning(parse_goal(one)) for one in GOALS]


@pytest.mark.parametrize(
    "text",
    [
        "goals:\n" + "".join(f"  - {goal}\n" for goal in GOALS),
        "Clinical goals: |\n" + "".join(f"  {goal}\n" for goal in GOALS),
        "goals:\n  Rectum: V60Gy < 35%\n  CTV: [D98 > 95%]\n  Spinal cord:\n    - D0.03cc < 45Gy",
        "goals: beside.csv",
    ],
)
def test_a_site_file_does_too(tmp_path, text):
    (tmp_path / "beside.csv").write_text("\n".join(GOALS))
    (tmp_path / "site.yaml").write_text(f"aliases:\n  Spinal cord: [Cord, 'Myelon, RM']\nshow names: No\n{text}")
    site = read_site(tmp_path / "site.yaml")
    assert [*map(meaning, site.goals)] == [meaning(parse_goal(one)) for one in GOALS]
    assert site.aliases == (("Spinal cord", "Cord", "Myelon", "RM"),) and not site.show_names
    assert "names no real scanner" in site.density_table()["note"]


def test_a_table_of_goals_replaces_the_sites_and_adds_its_aliases(tmp_path):
    (tmp_path / "site.yaml").write_text("goals: [Lung Dmean < 20Gy]\naliases: {Cord: Myelon}")
    (tmp_path / "goals.csv").write_text("structure,goal,aliases\nRectum,V60Gy < 35%,Rektum; Anorectum")
    site = read_site(tmp_path / "site.yaml", tmp_path / "goals.csv")
    assert [*map(str, site.goals)] == GOALS[:1]
    assert site.aliases == (("Cord", "Myelon"), ("Rectum", "Rektum", "Anorectum"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("goals.csv", "Title\nRectum V60Gy 35%\nCTV D98 > 95%", "line 2: 'Rectum V60Gy 35%' is not a goal"),
        ("goals.csv", "structure,goal\nCord,D0,03cc < 45Gy", "line 2 has more cells"),
        ("goals.csv", "structure,goal\n", "holds no goal"),
        ("goals.csv", "Cord Dmax < 45Gy\n" * 1001, "limit of 1000"),
        ("site.yaml", "goals:\n  - Cord Dmax < 45Gy\n  - Cord", "line 3: 'Cord' is not a goal"),
        ("site.yaml", "goals: []", "empty"),
        ("site.yaml", "goals: &all [*all]", "nested too deeply"),
        ("site.yaml", "goals:\n" + "  - Cord Dmax < 45Gy\n" * 1001, "limit of 1000"),
        ("site.yaml", "aliases: [Cord, Myelon]", "under aliases"),
        ("site.yaml", "show_names: perhaps", "yes or no"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_site(*([None] * (name == "goals.csv")), tmp_path / name)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("spinal_cord", [0]), ("Myelon", [0]), ("Parotid*", [2, 3]), ("CTV", [4, 5]), ("ctv high", [4]), ("Parotid", [])],
)
def test_a_goal_finds_its_structures(name, meant):
    organs = [(one, "") for one in ("Spinal Cord", "SpinalCord+3", "Parotid_L", "Parotid_R")]
    criteria, structures = (
        Criteria(aliases=(("SpinalCord", "myelon"),)),
        [*organs, ("CTV_High", "CTV"), ("Nodes", "CTV")],
    )
    assert criteria.meant_by(parse_goal(f"{name} Dmax < 45Gy"), structures) == meant
