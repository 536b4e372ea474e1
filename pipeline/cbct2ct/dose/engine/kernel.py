"""The pencil kernel of Nyholm et al. (Radiother Oncol 78:347, 2006, with its corrigendum), by beam quality.

At depth d, a pencil gives (A a exp(-a r) + B b exp(-b r)) / r at the radius r: a primary part and a scattered one.
"""

from dataclasses import dataclass

import numpy as np

from cbct2ct.errors import InputError

# Usual TPR 20/10 by nominal energy. The kernel's fit holds over this range.
_FLATTENED = {4: 0.63, 6: 0.67, 8: 0.71, 10: 0.738, 15: 0.762, 18: 0.78, 25: 0.80}
_UNFLATTENED = {6: 0.632, 10: 0.707, 11: 0.72}
# Each parameter is a polynomial in TPR 20/10, from its constant term up. Lengths are in cm.
_POLYNOMIALS = {
    "A1": (0.0128018, -0.0577391, 0.1790839, -0.2467955, 0.1328192, -0.0194684),
    "A2": (16.7815028, -279.4672663, 839.0016549, -978.4915013, 470.5317337, -69.2485573),
    "A3": (-0.0889669, -0.2587584, 0.7069203, -0.3654033, 0.002976, -0.0003786),
    "A4": (0.0017089, -0.016915, 0.051465, -0.063953, 0.032449, -0.0049121),
    "A5": (0.1431447, -0.2134626, 0.5825546, -0.2969273, -0.0011436, 0.0002219),
    "B1": (-42.7607523, 264.342472, -633.4540368, 731.5311577, -402.5280374, 82.4936551),
    "B2": (0.2428359, -2.5029336, 7.6128101, -9.5273454, 4.824984, -0.7097852),
    "B3": (-0.091042, -0.2621605, 0.7157244, -0.3664126, 9.3e-05, -2.32e-05),
    "B4": (0.0017284, -0.0172146, 0.0522109, -0.0643946, 0.0322177, -0.0047015),
    "B5": (-30.4609625, 354.2866078, -1073.2952368, 1315.2670101, -656.3702845, 96.5983711),
    "a1": (-0.0065985, 0.0242136, -0.0647001, 0.0265272, 0.0072169, -0.0020479),
    "a2": (-26.3337419, 435.6865552, -1359.8342546, 1724.6602381, -972.7565415, 200.3468023),
    "b1": (-80.7027159, 668.1710175, -2173.2445309, 3494.239349, -2784.4670834, 881.227651),
    "b2": (3.4685991, -41.2468479, 124.9729952, -153.2610078, 76.5242757, -11.2624113),
    "b3": (-39.6550497, 277.7202038, -777.0749505, 1081.5724508, -747.1056558, 204.5432666),
    "b4": (0.6514859, -4.7179961, 13.6742202, -19.7521659, 14.1873606, -4.0478845),
    "b5": (0.4695047, -3.6644336, 10.0039321, -5.1195905, -0.0007387, 0.000236),
}
# The fit turns upwards beyond this depth, so the attenuation there is continued.
_FITTED_DEPTH_MM = 400.0


def beam_quality(energy_mv: float, *, unflattened: bool) -> float:
    """The usual TPR 20/10 for a nominal energy, which must be one that the kernel covers."""
    table = _UNFLATTENED if unflattened else _FLATTENED
    if not min(table) <= energy_mv <= max(table):
        raise InputError(
            f"The dose cannot be estimated for {energy_mv:g} MV{' FFF' * unflattened}: the beam model covers "
            f"{min(table)} to {max(table)} MV. Recalculate the plan in the planning system."
        )
    return float(np.interp(energy_mv, list(table), list(table.values())))


@dataclass(frozen=True)
class PencilKernel:
    """The kernel's parameters by depth, for one beam quality."""

    tpr_20_10: float

    def _parameter(self, name: str) -> float:
        return float(np.polynomial.polynomial.polyval(self.tpr_20_10, _POLYNOMIALS[name]))

    def _depth_curve(self, letter: str, depth_mm: np.ndarray) -> np.ndarray:
        size, build_up, slope, bend, surface = (self._parameter(f"{letter}{number}") for number in range(1, 6))
        cm, fitted_cm = depth_mm / 10, np.minimum(depth_mm, _FITTED_DEPTH_MM) / 10
        attenuation = np.exp(slope * cm + bend * fitted_cm * (2 * cm - fitted_cm))
        return size * (1 - np.exp(build_up * np.hypot(cm, surface))) * attenuation

    def weights(self, depth_mm: np.ndarray) -> np.ndarray:
        """The weights A and B of the primary and the scattered part, as two rows."""
        return np.stack([self._depth_curve(letter, depth_mm) for letter in "AB"])

    def falls_per_mm(self, depth_mm: np.ndarray) -> np.ndarray:
        """The rates a and b at which the two parts fall off sideways, as two rows."""
        primary = self._parameter("a2") + self._parameter("a1") * depth_mm / 10
        return np.stack([primary, self._depth_curve("b", depth_mm)]) / 10
