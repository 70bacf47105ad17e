"""Evaluate skctr on random logs with temporal structure: python docs/benchmarks/random_logs.py"""

import sys
from pathlib import Path

import pandas as pd
from measure import run_sections
from scipy.stats import gmean

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from time_scenarios import make_time_scenario

SEEDS = range(1000, 1030)


def report_regret():
    ratios = {}
    for seed in SEEDS:
        scenario = make_time_scenario(seed)
        ratios[scenario.family, seed] = scenario.score_skctr() / scenario.score_reference()
        print(seed, scenario.family, f"{ratios[scenario.family, seed] - 1:+.1%}", flush=True)
    ratios = pd.Series(ratios)
    for family, values in *ratios.groupby(level=0), ("all", ratios):
        yield {
            "target": family,
            "mean regret": f"{gmean(values) - 1:+.1%}",
            "worst": f"{values.max() - 1:+.1%}",
            "logs above +10%": f"{(values > 1.1).sum()} of {len(values)}",
        }


if __name__ == "__main__":
    run_sections(temporal_regret=report_regret)
