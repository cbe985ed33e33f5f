"""Files, frames and arrays as observations or draws. Imports no model."""
