"""DCMI's structs, with natural alignment. tests/unit/test_dcmi.py holds their sizes."""

import ctypes
from ctypes import c_char, c_float, c_int, c_ubyte, c_uint, c_ulong, c_ulonglong, c_ushort
from typing import Any


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _spare(size: int) -> tuple[Any, str]:
    return c_ubyte * size, "reserved"


# fmt: off
_CHIP = (c_char * 32, "chip_type chip_name chip_ver"), (c_uint, "aicore_cnt")
ChipInfoV2 = _struct("chip_info_v2", *_CHIP, (c_char * 32, "npu_name"))
BoardInfo = _struct("board_info", (c_uint, "board_id pcb_id bom_id slot_id"))
PcieInfo = _struct(
    "pcie_info_all", (c_uint, "venderid subvenderid deviceid subdeviceid"), (c_int, "domain"),
    (c_uint, "bdf_busid bdf_deviceid bdf_funcid"), _spare(32))
HbmInfo = _struct(
    "hbm_info", (c_ulonglong, "memory_size"), (c_uint, "freq"), (c_ulonglong, "memory_usage"),
    (c_int, "temp"), (c_uint, "bandwith_util_rate"))
MemoryInfo = _struct(
    "get_memory_info_stru", (c_ulonglong, "memory_size memory_available"), (c_uint, "freq"),
    (c_ulong, "hugepagesize hugepages_total hugepages_free"), (c_uint, "utiliza"), _spare(60))
ProcessInfo = _struct("proc_mem_info", (c_int, "proc_id"), (c_ulong, "proc_mem_usage"))
IpAddress = _struct("ip_addr", (c_ubyte * 16, "u_addr"), (c_int, "ip_type"))
SuperPodInfo = _struct(
    "spod_info", (c_uint, "sdid scale_type super_pod_id server_id chassis_id super_pod_type"),
    (c_uint * 6, "reserved"))

EventFilter = _struct(
    "event_filter", (c_ulonglong, "filter_flag"), (c_uint, "event_id"),
    (c_ubyte, "severity node_type"), _spare(32))
FaultEvent = _struct(
    "dms_fault_event", (c_uint, "event_id"), (c_ushort, "deviceid"),
    (c_ubyte, "node_type node_id sub_node_type sub_node_id severity assertion"),
    (c_int, "event_serial_num notify_serial_num"), (c_ulonglong, "alarm_raised_time"),
    (c_char * 256, "event_name"), (c_char * 32, "additional_info"), _spare(32))
Event = _struct("event", (c_int, "type"), (FaultEvent, "event_t"))

BaseResource = _struct(
    "base_resource", (c_ulonglong, "token token_max task_timeout"), (c_uint, "vfg_id"),
    (c_ubyte, "vip_mode"), _spare(31))
ComputingResource = _struct(
    "computing_resource", (c_float, "aic aiv"),
    (c_ushort, "dsa rtsq acsq cdqm c_core ffts sdma pcie_dma"), (c_ulonglong, "memory_size"),
    (c_uint, "event_id notify_id stream_id model_id"),
    (c_ushort, "topic_schedule_aicpu host_ctrl_cpu host_aicpu device_aicpu topic_ctrl_cpu_slot"),
    (c_uint, "vdev_aicore_utilization"), (c_ulonglong, "vdev_memory_total vdev_memory_free"),
    _spare(12))
MediaResource = _struct("media_resource", (c_float, "jpegd jpege vpc vdec pngd venc"), _spare(32))
_RESOURCES = (BaseResource, "base"), (ComputingResource, "computing"), (MediaResource, "media")
VirtualInfo = _struct(
    "vdev_query_info", (c_char * 16, "name"), (c_uint, "status is_container_used vfid vfg_id"),
    (c_ulonglong, "container_id"), *_RESOURCES)
VirtualQuery = _struct("vdev_query_stru", (c_uint, "vdev_id"), (VirtualInfo, "query_info"))
TotalResource = _struct(
    "soc_total_resource", (c_uint, "vdev_num"), (c_uint * 32, "vdev_id"),
    (c_uint, "vfg_num vfg_bitmap"), *_RESOURCES)
CreateRequest = _struct(
    "create_vdev_res_stru", (c_uint, "vdev_id vfg_id"), (c_char * 32, "template_name"), _spare(64))
CreateReply = _struct(
    "create_vdev_out", (c_uint, "vdev_id pcie_bus pcie_device pcie_func vfg_id"), _spare(32))

SwitchEvent = _struct(
    "LqDcmiEvent", (c_uint, "eventType subType"),
    (c_ushort, "peerportDevice peerportId switchChipid switchPortid"),
    (c_ubyte, "severity assertion"), _spare(6), (c_uint, "eventSerialNum notifySerialNum"),
    (c_ulong, "alarmRaisedTime"), (c_ubyte * 40, "additionalParam"),
    (c_char * 32, "additionalInfo"))
SwitchFilter = _struct(
    "lq_dcmi_event_filter", (c_int, "filterFlag eventTypeId"), (c_uint, "eventId"),
    (c_ubyte, "severity"), (c_uint, "chipId"))
# fmt: on

EventCallback = ctypes.CFUNCTYPE(None, ctypes.POINTER(Event))
SwitchCallback = ctypes.CFUNCTYPE(None, ctypes.POINTER(SwitchEvent))
