"""canter.sklearn against scikit-learn, with the same settings and epochs, in both float types."""

from collections.abc import Iterator
from functools import partial

from benchmarks.cases import Case, Options, Table
from benchmarks.data import Data, categories, digits, randhie, spectra, words
from benchmarks.entries import enter

MODULES = {"canter": "canter.sklearn", "sklearn": "sklearn.neural_network"}
DATASETS = {each.__name__: (each, "MLPClassifier") for each in (digits, categories, words, spectra)}
DATASETS["randhie"] = randhie, "MLPRegressor"


def load(dataset: str, dtype: str) -> dict[str, Data]:
    return {"data": DATASETS[dataset][0](dtype)}


def cases(dataset: str, task: str, epochs: int, goal: float) -> list[Case]:
    settings = {"kind": DATASETS[dataset][1], "epochs": epochs}
    entries = [
        entry
        for library, module in MODULES.items()
        for entry in enter(library, f"estimators.{task}", module=module, **settings)
    ]
    about = "" if task == "predict" else f"{epochs} epochs"
    name, fetch = f"{dataset}-{task}", partial(load, dataset)
    return [
        Case(f"{name}-{dtype}", entries, goal, about=about, load=partial(fetch, dtype))
        for dtype in ("float32", "float64")
    ]


def tables(options: Options) -> Iterator[Table]:
    fits = cases("digits", "fit", 100, goal=8) + cases("randhie", "fit", 20, goal=8)
    yield Table("An estimator's fit", fits, "ms")
    title = "A grid search of 20 points and 3 folds, compilation included"
    searches = cases("digits", "search", 100, goal=8) + cases("randhie", "search", 10, goal=8)
    yield Table(title, searches, "s", "first_call")
    sizes = {"categories": 10, "words": 4, "spectra": 30}
    wide = [case for name, epochs in sizes.items() for case in cases(name, "fit", epochs, goal=2)]
    yield Table("An estimator's fit on sparse or very wide data", wide, "ms")
    rows = cases("digits", "predict", 1, goal=5) + cases("randhie", "predict", 1, goal=5)
    yield Table("An estimator's predict for one row", rows, turn=0.04)
