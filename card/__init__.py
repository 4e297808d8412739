"""Pictures and Markdown for people: samples with their boxes, and the dataset card."""
