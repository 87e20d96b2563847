"""The settings of `canter learn`, from either of the ML-Agents formats and from flags."""
