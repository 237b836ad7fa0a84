"""What all op families share: argument checks, dtypes and Array API building blocks."""
