from collections import Counter
from dataclasses import dataclass

import numpy as np

STATUSES = ("regular", "at_maximum", "unbounded", "constant", "nonfinite")
DEFAULT_PENALTY = 5.0
FEWEST_MAXIMA = 5
ADVISED_MAXIMA = 20


@dataclass(frozen=True, eq=False)
class WeibullFit:
    """Reverse Weibull fits, F(x) = exp(-((location - x) / scale) ** shape). Each field holds one entry a fit.

    Attributes:
        location: The right endpoint. Never below the largest maximum.
        shape: At least 1.
        scale: In the unit of the data.
        ks_pvalue: Of the Kolmogorov-Smirnov test against the fit. Optimistic, as the same data chose the fit.
        low: The lower end of a 90% profile-likelihood interval for the endpoint.
        high: Its upper end, inf where the data set no upper limit.
        status: "regular"; "at_maximum", the endpoint is the largest maximum; "unbounded", the likelihood has no
            finite maximum, and location, shape and scale are inf; "constant", all maxima are equal, and the endpoint
            is their value; "nonfinite", the data hold NaN or inf, and every number is NaN.
    """

    location: np.ndarray
    shape: np.ndarray
    scale: np.ndarray
    ks_pvalue: np.ndarray
    low: np.ndarray
    high: np.ndarray
    status: np.ndarray

    def __repr__(self) -> str:
        shown = ", ".join(f"{one:.4g}" for one in self.location.flat[:6]) + (", ..." if self.location.size > 6 else "")
        return f"WeibullFit(location=[{shown}], status={dict(Counter(self.status.ravel().tolist()))})"


def from_table(table: np.ndarray) -> WeibullFit:
    """Split a table (..., 7), whose columns are the fields in order, with the status as an index into STATUSES."""
    location, shape, scale, ks_pvalue, low, high, codes = (table[..., i].copy() for i in range(7))
    return WeibullFit(location, shape, scale, ks_pvalue, low, high, np.asarray(np.array(STATUSES)[codes.astype(int)]))


def unfitted_row() -> list[float]:
    return [*[np.nan] * 6, STATUSES.index("nonfinite")]
