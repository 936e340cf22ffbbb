//! Every struct that we declare, and every constant that we use, against `ibverbs-sys`, whose
//! declarations come from another release of rdma-core.

use std::mem::{self, offset_of};

use ibverbs_sys as theirs;

use crate::verbs::sys as ours;

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! same_fields {
    ($name:ident: $($field:ident)*) => {
        // This stops compiling if the list leaves a field out.
        let _ = |ours::$name { $($field: _),* }| ();
        $(assert_eq!(
            (offset_of!(ours::$name, $field), size_of_field(|s: &ours::$name| &s.$field)),
            (offset_of!(theirs::$name, $field), size_of_field(|s: &theirs::$name| &s.$field)),
            stringify!($name.$field),
        );)*
        assert_eq!(align_of::<ours::$name>(), align_of::<theirs::$name>(), stringify!($name));
    };
}

macro_rules! same_structs {
    ($($name:ident: $($field:ident)*;)*) => {$(
        same_fields!($name: $($field)*);
        assert_eq!(size_of::<ours::$name>(), size_of::<theirs::$name>(), stringify!($name));
    )*};
}

#[test]
fn structs_agree_field_by_field() {
    same_structs! {
        ibv_gid__bindgen_ty_1: subnet_prefix interface_id;
        ibv_mw_bind_info: mr addr length mw_access_flags;
        ibv_pd: context handle;
        ibv_mr: context pd addr length handle lkey rkey;
        ibv_global_route: dgid flow_label sgid_index hop_limit traffic_class;
        ibv_ah_attr: grh dlid sl src_path_bits static_rate is_global port_num;
        ibv_qp_cap: max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data;
        ibv_qp_init_attr: qp_context send_cq recv_cq srq cap qp_type sq_sig_all;
        ibv_qp_attr: qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num
            qp_access_flags cap ah_attr alt_ah_attr pkey_index alt_pkey_index en_sqd_async_notify
            sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt
            rnr_retry alt_port_num alt_timeout rate_limit;
        ibv_sge: addr length lkey;
        ibv_send_wr: wr_id next sg_list num_sge opcode send_flags __bindgen_anon_1 wr qp_type
            __bindgen_anon_2;
        ibv_send_wr__bindgen_ty_2__bindgen_ty_1: remote_addr rkey;
        ibv_send_wr__bindgen_ty_2__bindgen_ty_2: remote_addr compare_add swap rkey;
        ibv_send_wr__bindgen_ty_2__bindgen_ty_3: ah remote_qpn remote_qkey;
        ibv_send_wr__bindgen_ty_3__bindgen_ty_1: remote_srqn;
        ibv_send_wr__bindgen_ty_4__bindgen_ty_1: mw rkey bind_info;
        ibv_send_wr__bindgen_ty_4__bindgen_ty_2: hdr hdr_sz mss;
        ibv_recv_wr: wr_id next sg_list num_sge;
        ibv_qp: context qp_context pd send_cq recv_cq srq handle qp_num state qp_type mutex cond
            events_completed;
        ibv_async_event: element event_type;
        ibv_comp_channel: context fd refcnt;
        ibv_cq: context channel cq_context handle cqe mutex cond comp_events_completed
            async_events_completed;
        ibv_context_ops: _compat_query_device _compat_query_port _compat_alloc_pd _compat_dealloc_pd
            _compat_reg_mr _compat_rereg_mr _compat_dereg_mr alloc_mw bind_mw dealloc_mw
            _compat_create_cq poll_cq req_notify_cq _compat_cq_event _compat_resize_cq
            _compat_destroy_cq _compat_create_srq _compat_modify_srq _compat_query_srq
            _compat_destroy_srq post_srq_recv _compat_create_qp _compat_query_qp _compat_modify_qp
            _compat_destroy_qp post_send post_recv _compat_create_ah _compat_destroy_ah
            _compat_attach_mcast _compat_detach_mcast _compat_async_event;
        ibv_context: device ops cmd_fd async_fd num_comp_vectors mutex abi_compat;
    }
}

/// Newer releases add to this struct, but the symbol that we call fills only its oldest form.
#[test]
fn port_attributes_are_a_prefix_of_theirs() {
    same_fields! {
        ibv_port_attr: state max_mtu active_mtu gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr
            qkey_viol_cntr pkey_tbl_len lid sm_lid lmc max_vl_num sm_sl subnet_timeout
            init_type_reply active_width active_speed phys_state link_layer flags port_cap_flags2
    }
}

/// Their completion hides some fields, so this reads ours through their accessors.
#[test]
fn completions_agree() {
    // SAFETY: both structs are integers only, and `transmute` checks that their sizes are equal.
    let read: theirs::ibv_wc = unsafe {
        mem::transmute::<ours::ibv_wc, _>(ours::ibv_wc {
            wr_id: 1,
            status: 2,
            opcode: 3,
            vendor_err: 4,
            byte_len: 5,
            __bindgen_anon_1: ours::ibv_wc__bindgen_ty_1 { imm_data: mem::ManuallyDrop::new(6) },
            qp_num: 7,
            src_qp: 8,
            wc_flags: 9,
            pkey_index: 10,
            slid: 11,
            sl: 12,
            dlid_path_bits: 13,
        })
    };
    assert_eq!((read.wr_id(), read.error(), read.opcode(), read.len()), (1, Some((2, 4)), 3, 5));
    assert_eq!((read.imm_data, read.qp_num, read.src_qp, read.wc_flags.0), (6, 7, 8, 9));
    assert_eq!((read.pkey_index, read.slid, read.sl, read.dlid_path_bits), (10, 11, 12, 13));
}

#[test]
fn constants_agree() {
    macro_rules! same_values {
        ($value:expr, $($kind:ident: $($name:ident)*;)*) => {$($(
            let value = $value;
            assert_eq!(ours::$name, value(theirs::$kind::$name), stringify!($name));
        )*)*};
    }
    same_values! { std::convert::identity,
        ibv_wc_status: IBV_WC_SUCCESS;
        ibv_qp_type: IBV_QPT_RC;
        ibv_port_state: IBV_PORT_ACTIVE;
        ibv_qp_state: IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS IBV_QPS_ERR;
        ibv_wr_opcode: IBV_WR_RDMA_WRITE IBV_WR_RDMA_WRITE_WITH_IMM IBV_WR_SEND_WITH_IMM IBV_WR_RDMA_READ;
    }
    same_values! { |flag: theirs::ibv_access_flags| flag.0,
        ibv_access_flags: IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_WRITE IBV_ACCESS_REMOTE_READ
            IBV_ACCESS_RELAXED_ORDERING;
    }
    same_values! { |flag: theirs::ibv_qp_attr_mask| flag.0,
        ibv_qp_attr_mask: IBV_QP_STATE IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_AV
            IBV_QP_PATH_MTU IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY IBV_QP_RQ_PSN
            IBV_QP_MAX_QP_RD_ATOMIC IBV_QP_MIN_RNR_TIMER IBV_QP_SQ_PSN IBV_QP_MAX_DEST_RD_ATOMIC
            IBV_QP_DEST_QPN;
    }
    same_values! { |flag: theirs::ibv_send_flags| flag.0,
        ibv_send_flags: IBV_SEND_INLINE IBV_SEND_SIGNALED;
    }
    assert_eq!(
        [ours::IBV_EVENT_PORT_ERR, ours::IBV_EVENT_DEVICE_FATAL, ours::IBV_EVENT_GID_CHANGE],
        [theirs::IBV_EVENT_PORT_ERR, theirs::IBV_EVENT_DEVICE_FATAL, theirs::IBV_EVENT_GID_CHANGE],
    );
}
