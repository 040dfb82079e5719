"""Reading images, masks and data set folders, and sharing images out among sites."""
