"""Evaluate random schedules of partial_fit calls: python docs/benchmarks/update_schedules.py

The generator is tests/update_scenarios.py.
"""

import sys
from pathlib import Path

import numpy as np
from measure import run_sections
from scipy.stats import gmean

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from update_scenarios import COMPONENTS, make_scenario, score_scenario

SEEDS = range(2000, 2012)  # not used in development


def report_schedules():
    scenarios = [make_scenario(seed) for seed in SEEDS]
    scores = np.array([score_scenario(scenario) for scenario in scenarios])
    for name in [*COMPONENTS, "all"]:
        is_selected = [name == "all" or name in scenario.components for scenario in scenarios]
        regrets, n_excess_ids, n_missing_ids = scores[is_selected].T
        yield {
            "component": name.replace("_", " "),
            "schedules": len(regrets),
            "mean regret": f"{gmean(1 + regrets) - 1:+.1%}",
            "worst": f"{regrets.max():+.1%}",
            "excess ids": f"{n_excess_ids.sum():.0f}",
            "missing ids": f"{n_missing_ids.sum():.0f}",
        }


if __name__ == "__main__":
    run_sections(update_schedules=report_schedules)
