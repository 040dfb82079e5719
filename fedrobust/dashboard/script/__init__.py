"""A folder of its own, because Streamlit puts its script's folder at the front of the import path."""
