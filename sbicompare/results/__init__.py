"""Result records, metrics and the verdict."""
