"""The provider protocols: one ProviderApi subclass for each, and the helpers that they share."""
