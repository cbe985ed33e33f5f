"""Code that runs in an external package's environment: Python 3.11 or later, with NumPy and without sbicompare."""
