"""Which losses and metrics of Keras look at one row at a time. The rest get the whole batch."""

from typing import Any

from launcher.task.keras.flavours import Flavour

_FUNCTIONS = {
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error", "huber", "log_cosh"),
    *("mean_squared_logarithmic_error", "poisson", "kl_divergence", "cosine_similarity", "ctc"),
    *("hinge", "squared_hinge", "categorical_hinge"),
    *("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"),
    *("binary_focal_crossentropy", "categorical_focal_crossentropy", "categorical_generalized_cross_entropy"),
    *("accuracy", "binary_accuracy", "categorical_accuracy", "sparse_categorical_accuracy"),
    *("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy"),
    *(
        "binary_matches",
        "categorical_matches",
        "sparse_categorical_matches",
        "sparse_top_k_categorical_matches",
    ),
}


def is_row_wise(flavour: Flavour, function: Any, options: dict[str, Any], y_pred: Any) -> bool:
    """They reduce the last axis, which in a vector is that of the rows."""
    is_known = flavour.is_own(function) and getattr(function, "__name__", "") in _FUNCTIONS
    rank = getattr(getattr(y_pred, "shape", None), "rank", None) or 0
    return is_known and rank >= 2 and options.get("axis", -1) not in (0, -rank)
