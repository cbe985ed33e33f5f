"""Neural methods, on the sbi package's estimators."""
