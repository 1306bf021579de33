"""Who sends what, when and by which route. It knows pieces and bytes, and no architecture."""
