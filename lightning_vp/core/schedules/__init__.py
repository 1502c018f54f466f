"""Rules that choose the virtual noise's covariance Σ_t from what happened before update t."""
