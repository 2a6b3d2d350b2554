"""Energy and emissions, measured by codecarbon without the network."""

import logging
import time
from typing import Any

from onward.base.durations import Duration, wall_time
from onward.base.errors import UsageError, not_among
from onward.extras import require
from onward.loop.hook import Hook
from onward.loop.trainer import Trainer, handle_of
from onward.runs.events import EnergyUsed


def _offline_tracker(country: str, region: str | None) -> Any:
    from codecarbon import OfflineEmissionsTracker

    # Whatever is left out here is read from config files and the environment, which may ask for uploads.
    return OfflineEmissionsTracker(
        country_iso_code=country,
        region=region,
        cloud_provider=None,
        cloud_region=None,
        output_methods=[],
        output_handlers=[],
        output_dir=".",
        live_output_file=None,
        emissions_endpoint=None,
        electricitymaps_api_token="",
        use_national_grid_eso_api=False,
        allow_multiple_runs=True,  # its lock would take over SIGTERM
        log_level="error",
    )


class Energy(Hook):
    """Adds the run's energy and emissions so far to timings.jsonl, summed over restarts.

    The sums go on from the last line of that file rather than from a checkpoint: steps that a kill has lost did
    use their energy.

    Args:
        country: The three-letter ISO code of where it runs, such as "DEU", for the carbon intensity of the grid.
        region: A state or province, where codecarbon has figures for one, such as "california".
        every: The wall time between two lines. Another is written when `fit` is over, however it ended.

    Attributes:
        kwh: The energy as of the last line.
        kg_co2: The emissions as of the last line, in kilograms of CO2 equivalent.
    """

    priority = 100  # the first to start and the last to close

    def __init__(self, country: str, *, region: str | None = None, every: str | Duration = "1 min") -> None:
        require("Energy", "codecarbon", extra="energy")
        from codecarbon.input import DataSource

        self.country, self.region = str(country).upper(), region
        countries = DataSource().get_global_energy_mix_data()  # type: ignore[no-untyped-call]
        if self.country not in countries:
            raise not_among("Energy's country", self.country, "the three-letter codes", countries)
        if not isinstance(region, str | None):
            raise UsageError(f"Energy's region must be a name, such as 'california', not {region!r}")
        self._gap = wall_time(every, "Energy's every")
        self.kwh = self.kg_co2 = 0.0
        self._tracker: Any = None

    def start(self, trainer: Trainer) -> None:
        sums = [(used.kwh, used.kg_co2) for used in handle_of(trainer).earlier_events() if isinstance(used, EnergyUsed)]
        self._earlier = self.kwh, self.kg_co2 = sums[-1] if sums else (0.0, 0.0)
        logging.getLogger("codecarbon").setLevel(logging.ERROR)  # it talks before it reads its own log_level
        self._tracker = _offline_tracker(self.country, self.region)
        self._tracker.start()
        self._due = time.monotonic() + self._gap

    def after_step(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._due:
            self._write(trainer, self._tracker.flush())

    def close(self, trainer: Trainer) -> None:
        self._write(trainer, self._tracker.stop())
        self._tracker = None
        handle_of(trainer).inform(f"energy so far: {self.kwh:.3g} kWh, {self.kg_co2:.3g} kg of CO2 equivalent")

    def _write(self, trainer: Trainer, emissions: float | None) -> None:
        run = handle_of(trainer)
        self._due = time.monotonic() + self._gap
        if emissions is None:  # codecarbon logs its errors, and raises none
            run.warn("codecarbon could not measure the energy, so the sums in timings.jsonl are too low")
            return
        self.kwh = self._earlier[0] + float(self._tracker._total_energy.kWh)  # it has no public reading in mid-run
        self.kg_co2 = self._earlier[1] + float(emissions)
        run.write_timing(EnergyUsed(step=trainer.step, kwh=self.kwh, kg_co2=self.kg_co2))
