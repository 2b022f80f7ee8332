"""Choose the items that a run scores, so that none of them, nor a duplicate of one, is trained on.

Items that give each other away form a group, such as the copies of a text or the questions on one passage.
`groups` has a number for each item, and a group always lies wholly on one side.
"""

import numpy as np

from ipujax.train.config import RunConfig

Splits = dict[str, np.ndarray]  #: the numbers of the items in "train", "val" and "test"

VALIDATION_SHARE = 0.1  # of the training items, where `patience` finds no val split
_SPLITTING = 0  # the random stream, apart from those of `datasets`


def splitting_rng(config: RunConfig) -> np.random.Generator:
    """Return the generator that chooses a run's held-out items."""
    return np.random.default_rng([config.seed, _SPLITTING])


def is_split_at_random(config: RunConfig, splits: Splits) -> bool:
    """Return whether the scored items are drawn from the training split, and not given by the files."""
    return bool(config.folds or (config.holdout and len(splits) == 1))


def lacks_validation(config: RunConfig, splits: Splits) -> bool:
    """Return whether the run needs a val split that these splits do not have."""
    return config.patience is not None and "val" not in splits


def partition(
    config: RunConfig, splits: Splits, groups: np.ndarray | None, strata: np.ndarray | None, notes: list[str]
) -> list[Splits]:
    """Return the splits of each model to train: one model, or one for each fold.

    Args:
        splits: those that the files give.
        groups: each item's group, or None if every item stands alone.
        strata: each item's class, to balance the sides, or None.
        notes: is told what was held out and left out.
    """
    if not is_split_at_random(config, splits):
        return [splits if groups is None else _separated(splits, groups, notes)]
    pool = splits["train"]
    groups = np.arange(pool.max() + 1) if groups is None else groups
    order, sizes = _shuffled_groups(config, pool, groups, strata)
    if config.folds:
        if config.folds > len(order):
            raise ValueError(
                f"folds is {config.folds}, but there are only {len(order)} distinct training items"
            )
        if len(splits) > 1:
            notes.append("Cross-validation uses the training split alone.")
        chosen = [order[fold :: config.folds] for fold in range(config.folds)]
    elif not (wanted := int(config.holdout * len(pool))):
        return [splits]
    elif len(order) == 1 or not len(small := order[sizes <= 2 * wanted]):
        notes.append(
            f"The {len(pool):,} items repeat only {len(order):,} texts, passages or graphs, which is too few "
            "to hold one out. Nothing is scored."
        )
        return [splits]
    else:
        count = max(int(config.holdout * len(small)), 1)
        chosen = [small[(2 * np.arange(count) + 1) * len(small) // (2 * count)]]
    tests = [np.sort(pool[np.isin(groups[pool], held)]) for held in chosen]
    if not config.folds:
        notes.append(f"The data has no test split, so {len(tests[0]):,} of {len(pool):,} items are held out.")
    return [{"train": np.setdiff1d(pool, test), "test": test} for test in tests]


def _shuffled_groups(
    config: RunConfig, pool: np.ndarray, groups: np.ndarray, strata: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups and their sizes by class, then size, then chance. Every nth is a balanced sample."""
    items = splitting_rng(config).permutation(pool)
    found, firsts, sizes = np.unique(groups[items], return_index=True, return_counts=True)
    order = np.lexsort([firsts, -sizes] if strata is None else [firsts, -sizes, strata[items[firsts]]])
    return found[order], sizes[order]


def _separated(splits: Splits, groups: np.ndarray, notes: list[str]) -> Splits:
    """Part the files' own splits. The side that loses the smaller share gives up the groups that both have.

    That is nearly always training, so a published test set stays whole and its scores comparable.
    """
    train = splits["train"]
    scored = np.concatenate([train[:0], *(items for name, items in splits.items() if name != "train")])
    is_shared = np.isin(groups[train], groups[scored])
    if not is_shared.any():
        return splits
    if is_shared.mean() >= np.isin(groups[scored], groups[train]).mean():
        return without_trained_groups(splits, groups, notes)
    notes.append(
        f"{is_shared.sum():,} of {len(train):,} training items are left out, since a scored item repeats "
        "them or their passage."
    )
    return splits | {"train": train[~is_shared]}


def without_trained_groups(splits: Splits, groups: np.ndarray, notes: list[str]) -> Splits:
    """Return the splits without the scored items whose group is trained on. A split may vanish."""
    kept = {"train": splits["train"]}
    for name, items in splits.items():
        if name == "train":
            continue
        is_trained = np.isin(groups[items], groups[splits["train"]])
        if is_trained.any():
            notes.append(
                f"{is_trained.sum():,} of {len(items):,} {name} items are not scored, since training has "
                "the same item or passage."
            )
        if not is_trained.all():
            kept[name] = items[~is_trained]
    return kept
