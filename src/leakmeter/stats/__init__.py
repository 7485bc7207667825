"""ROC curves, confidence intervals, hypothesis tests and cross-fitting, as functions of arrays."""
