"""The gallery: one HTML page that holds some samples, their graphs, and the script that shows them."""
