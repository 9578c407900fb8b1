"""What each kind of plugin implements, and the records that pass between them."""
