"""Sharing devices through TVM's tracker."""
