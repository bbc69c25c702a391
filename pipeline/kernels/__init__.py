"""Lowers an ONNX graph to a list of kernel launches. Nothing here knows any device's library.

nodes --operators--> steps --fusion--> groups --codegen--> launches --arena--> Program
"""
