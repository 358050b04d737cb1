"""Every benchmark of `prob-sparse bench`. Each times ours and its peers in the same run."""
