import pytest

from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient


@pytest.fixture(scope="session")
def patients():
    """For each site, a planning CT far from the origin and a simulated treatment day."""
    made = {}
    for seed, site in enumerate(("pelvis", "head")):
        ct = generate_patient(site, seed, spacing_mm=(3.0, 3.0, 3.0), length_mm=210)
        ct.SetOrigin((-150.0, 90.0, -640.0))
        made[site] = ct, simulate_pair(ct, seed, pixel_mm=3.0, length_mm=90)
    return made
