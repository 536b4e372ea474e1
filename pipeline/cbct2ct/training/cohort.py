"""The prepared cases that a run trains and validates on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io.nifti import map_volume
from cbct2ct.metrics.traits import ranges_of
from cbct2ct.store.bundles import PREPARATION_IDS, check_same_settings
from cbct2ct.store.datalist import TRAINING_FILES, read_datalist, scan_hashes
from cbct2ct.store.results import PreparedCase


class Cohort:
    """The training and validation cases. Their settings must be those of `config`, and every file must be whole."""

    def __init__(
        self, *, dataset_dir: Path | str | None, config: Mapping[str, Any], scanners: Sequence[str] | None = ()
    ) -> None:
        self.training: list[dict[str, Any]] = []
        self.validation: list[dict[str, Any]] = []
        self.settings: dict[str, Any] = {}
        if dataset_dir is None:  # MONAI builds a trainer just to check a bundle.
            return
        self.folder = Path(str(dataset_dir)).resolve()
        datalist = read_datalist(self.folder)
        method = datalist.settings["mask_method"]
        asked = str(config["mask_method"]).lower()
        wanted = {**config, "mask_method": method if asked == "auto" else asked}
        remedy = "Give `prepare` and `train` the same bundle and the same overrides."
        check_same_settings(datalist.settings, wanted, ids=PREPARATION_IDS, owner="The prepared data", remedy=remedy)
        present = sorted({entry["scanner"] for entry in datalist.training})
        if scanners is None:
            raise InputError(f"""Name the scanner with `--scanners '["NAME"]'`. Training cases are from: {present}.""")
        scanners = [scanners] if isinstance(scanners, str) else [str(name) for name in scanners]
        if not present:
            raise InputError(f"{self.folder} has no training case. Mark some cases `train` in the manifest.")
        if unknown := set(scanners) - set(present):
            raise InputError(f"No training case is from {', '.join(sorted(unknown))}. Set `scanners` from: {present}.")
        self.training, self.validation = (
            [entry for entry in section if not scanners or entry["scanner"] in scanners]
            for section in (datalist.training, datalist.validation)
        )
        for entry in self.training + self.validation:
            for key in TRAINING_FILES:
                map_volume(entry[key])
            if (
                not (record := PreparedCase.find(self.folder / entry["case"]))
                or record.fingerprint != entry["fingerprint"]
            ):
                raise InputError(
                    f"The case {entry['case']} in {self.folder} was changed by a `prepare` that did not finish. "
                    "Run that again, to its end."
                )
        seen_ranges = config["seen_ranges"] or ranges_of(entry["traits"] for entry in self.training)
        # What the run's configs take over from the data.
        self.settings = {"mask_method": method, "seen_ranges": seen_ranges}

    def scan_hashes(self) -> set[str]:
        """The hashes of every scan that the run sees."""
        return {sha256 for entry in self.training + self.validation for sha256 in scan_hashes(entry)}

    def summary(self) -> dict[str, Any]:
        """Describe the cohort by counts and digests, which name no patient."""
        counts = {"training_patients": len({entry["patient"] for entry in self.training})}
        for name, entries in ("training", self.training), ("validation", self.validation):
            counts[f"{name}_cases"] = len(entries)
            counts[f"simulated_{name}_cases"] = sum(entry["simulated"] for entry in entries)
        return counts | {"case_fingerprints": [entry["fingerprint"] for entry in self.training + self.validation]}
