"""Every use of a private name of Flower, Ray or Streamlit."""
