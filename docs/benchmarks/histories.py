"""Evaluate skctr on tables with histories: python docs/benchmarks/histories.py [section ...]"""

import time

from measure import run_sections
from request_logs import load_history_requests
from sklearn.metrics import log_loss, roc_auc_score
from tables import load_split

from skctr import DCNClassifier


def score_model(model, train, test):
    start = time.process_time()
    model.fit(*train)
    seconds, (X_test, y_test) = time.process_time() - start, test
    y_proba = model.predict_proba(X_test)[:, 1]
    return {
        "log loss": f"{log_loss(y_test, y_proba):.4f}",
        "AUC": f"{roc_auc_score(y_test, y_proba):.4f}",
        "fit, CPU s": f"{seconds:.0f}",
    }


def report_amazon():
    scores = score_model(DCNClassifier(random_state=0), *load_history_requests())
    yield {"amazon_electronics, test": "default"} | scores


def report_kuairand():
    splits = load_split("kuairand", "train"), load_split("kuairand", "valid")
    for name, history_features in ("default", "auto"), ("`history_features={}`", {}):
        model = DCNClassifier(
            history_features=history_features, out_of_time_only=True, random_state=0
        )
        yield {"kuairand, validation": name} | score_model(model, *splits)


if __name__ == "__main__":
    run_sections(amazon_histories=report_amazon, kuairand_histories=report_kuairand)
