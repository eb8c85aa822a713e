"""The backend for Huawei's Ascend NPUs, on DCMI."""
