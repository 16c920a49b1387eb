"""Image-text models as zero-shot classifiers, for the loaders and for Multi-Shield."""
