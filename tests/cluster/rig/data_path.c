// An imitation of the eBPF data paths of Cilium and Calico, for one Service, in IPv4 or IPv6.
//
// As in those, a Service is translated at `connect` by a program on a cgroup above the pods', or else in tc on the pod's
// link. A packet then goes up the host's stack, or is masqueraded here and redirected to the uplink. Its reply is then
// redirected into the pod, so netfilter sees neither, and the pod's link does not show the reply.
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define API_PORT bpf_htons(6443)
#define MOST_BACKENDS 4
#define SYN 0x02

// An IPv4 address is mapped.
struct end {
	__u32 ip[4];
	__u32 port;
};

struct settings {
	__u32 translates_in_tc, redirects, uplink, backend_count;
	struct end service, node, backends[MOST_BACKENDS];
};

struct choice {
	struct end backend;
	__u32 first_sequence;
};

struct client {
	struct end end;
	__u32 link;
};

#define MAP(name, kind, key_type, value_type, size) \
	struct { \
		__uint(type, kind); \
		__type(key, key_type); \
		__type(value, value_type); \
		__uint(max_entries, size); \
	} name SEC(".maps")

MAP(all_settings, BPF_MAP_TYPE_ARRAY, __u32, struct settings, 1);
MAP(choices, BPF_MAP_TYPE_HASH, struct end, struct choice, 16384);
MAP(ports_by_client, BPF_MAP_TYPE_HASH, struct end, __u32, 16384);
MAP(clients_by_port, BPF_MAP_TYPE_HASH, __u32, struct client, 16384);

enum side { SOURCE, DESTINATION };

struct segment {
	struct end ends[2];
	__u32 is_v6, sequence, flags;
};

static __always_inline struct settings *get_settings(void)
{
	__u32 only = 0;
	return bpf_map_lookup_elem(&all_settings, &only);
}

static __always_inline int is_same(const struct end *a, const struct end *b)
{
	return a->ip[0] == b->ip[0] && a->ip[1] == b->ip[1] && a->ip[2] == b->ip[2] && a->ip[3] == b->ip[3] &&
	       a->port == b->port;
}

static __always_inline struct end *any_backend(struct settings *settings)
{
	return &settings->backends[bpf_get_prandom_u32() % settings->backend_count % MOST_BACKENDS];
}

static __always_inline __u32 tcp_offset(const struct segment *segment)
{
	return ETH_HLEN + (segment->is_v6 ? 40 : 20);
}

static __always_inline int read_segment(struct __sk_buff *skb, struct segment *segment)
{
	__u8 protocol = 0;
	struct {
		__u16 ports[2];
		__u32 sequence, acknowledgement;
		__u8 length, flags;
	} tcp = {};

	segment->is_v6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	if (!segment->is_v6 && skb->protocol != bpf_htons(ETH_P_IP))
		return 0;
	bpf_skb_load_bytes(skb, ETH_HLEN + (segment->is_v6 ? 6 : 9), &protocol, 1);
	if (protocol != IPPROTO_TCP || bpf_skb_load_bytes(skb, tcp_offset(segment), &tcp, sizeof(tcp)))
		return 0;
	for (int side = SOURCE; side <= DESTINATION; side++) {
		struct end *end = &segment->ends[side];
		end->port = tcp.ports[side];
		end->ip[2] = bpf_htonl(0xffff);
		if (segment->is_v6)
			bpf_skb_load_bytes(skb, ETH_HLEN + 8 + 16 * side, end->ip, 16);
		else
			bpf_skb_load_bytes(skb, ETH_HLEN + 12 + 4 * side, &end->ip[3], 4);
	}
	segment->sequence = tcp.sequence;
	segment->flags = tcp.flags;
	return 1;
}

static __always_inline void rewrite(struct __sk_buff *skb, struct segment *segment, enum side side, struct end to)
{
	struct end *from = &segment->ends[side];
	__u32 tcp = tcp_offset(segment);
	__u16 port = to.port;
	__s64 difference = bpf_csum_diff(from->ip, 16, to.ip, 16, 0);

	if (segment->is_v6) {
		bpf_skb_store_bytes(skb, ETH_HLEN + 8 + 16 * side, to.ip, 16, 0);
	} else {
		bpf_skb_store_bytes(skb, ETH_HLEN + 12 + 4 * side, &to.ip[3], 4, 0);
		bpf_l3_csum_replace(skb, ETH_HLEN + 10, 0, difference, 0);
	}
	bpf_l4_csum_replace(skb, tcp + 16, 0, difference, BPF_F_PSEUDO_HDR);
	bpf_l4_csum_replace(skb, tcp + 16, from->port, port, sizeof(port));
	bpf_skb_store_bytes(skb, tcp + 2 * side, &port, sizeof(port), 0);
	*from = to;
}

// A repeated SYN goes where the first one went.
static __always_inline void translate(struct __sk_buff *skb, struct segment *segment, struct settings *settings)
{
	struct choice *known = bpf_map_lookup_elem(&choices, &segment->ends[SOURCE]);
	struct choice choice = {*any_backend(settings), segment->sequence};

	if (known && (segment->flags != SYN || known->first_sequence == segment->sequence))
		choice = *known;
	else
		bpf_map_update_elem(&choices, &segment->ends[SOURCE], &choice, BPF_ANY);
	rewrite(skb, segment, DESTINATION, choice.backend);
}

// A new connection from the same port straight to the same backend must get its replies unchanged.
static __always_inline void forget_choice(struct segment *segment)
{
	struct choice *known = bpf_map_lookup_elem(&choices, &segment->ends[SOURCE]);

	if (known && segment->flags == SYN && is_same(&known->backend, &segment->ends[DESTINATION]))
		bpf_map_delete_elem(&choices, &segment->ends[SOURCE]);
}

static __always_inline void translate_back(struct __sk_buff *skb, struct segment *segment, struct settings *settings)
{
	struct choice *choice = bpf_map_lookup_elem(&choices, &segment->ends[DESTINATION]);

	if (choice && is_same(&choice->backend, &segment->ends[SOURCE]))
		rewrite(skb, segment, SOURCE, settings->service);
}

// The real ones keep a port unless it is taken. Here every odd port counts as taken, so that both cases are common.
static __always_inline __u32 port_for(struct client *client)
{
	__u32 *known = bpf_map_lookup_elem(&ports_by_client, &client->end);
	__u32 port = client->end.port;

	if (known)
		return *known;
	for (int attempt = 0; attempt < 32; attempt++) {
		if (bpf_ntohs(port) % 2 == 0 && !bpf_map_update_elem(&clients_by_port, &port, client, BPF_NOEXIST)) {
			bpf_map_update_elem(&ports_by_client, &client->end, &port, BPF_ANY);
			return port;
		}
		port = bpf_htons((bpf_get_prandom_u32() | 0x8000) & 0xfffe);
	}
	return 0;
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	struct settings *settings = get_settings();
	struct segment segment = {};

	if (!settings || !read_segment(skb, &segment))
		return TC_ACT_OK;
	if (is_same(&segment.ends[DESTINATION], &settings->service)) {
		if (!settings->translates_in_tc)
			return TC_ACT_SHOT;
		translate(skb, &segment, settings);
	} else {
		forget_choice(&segment);
	}
	if (!settings->redirects || segment.ends[DESTINATION].port != API_PORT)
		return TC_ACT_OK;

	struct client client = {segment.ends[SOURCE], skb->ifindex};
	struct end masquerade = settings->node;

	masquerade.port = port_for(&client);
	rewrite(skb, &segment, SOURCE, masquerade);
	return bpf_redirect_neigh(settings->uplink, 0, 0, 0);
}

// It is also an ingress policy: a real reply comes from a backend, and never from the Service.
SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	struct settings *settings = get_settings();
	struct segment segment = {};

	if (!settings || !read_segment(skb, &segment))
		return TC_ACT_OK;
	if (is_same(&segment.ends[SOURCE], &settings->service))
		return TC_ACT_SHOT;
	translate_back(skb, &segment, settings);
	return TC_ACT_OK;
}

SEC("tc")
int from_uplink(struct __sk_buff *skb)
{
	struct settings *settings = get_settings();
	struct segment segment = {};

	if (!settings || !read_segment(skb, &segment) || segment.ends[SOURCE].port != API_PORT)
		return TC_ACT_OK;

	struct client *client = bpf_map_lookup_elem(&clients_by_port, &segment.ends[DESTINATION].port);

	if (!client)
		return TC_ACT_OK;
	rewrite(skb, &segment, DESTINATION, client->end);
	translate_back(skb, &segment, settings);
	return bpf_redirect_peer(client->link, 0);
}

// Gives the backend that takes the place of `dialled`, if that is the Service.
static __always_inline struct end *balance(const struct end *dialled)
{
	struct settings *settings = get_settings();

	return settings && is_same(dialled, &settings->service) ? any_backend(settings) : 0;
}

SEC("cgroup/connect4")
int connect4(struct bpf_sock_addr *call)
{
	struct end dialled = {{0, 0, bpf_htonl(0xffff), call->user_ip4}, call->user_port};
	struct end *backend = balance(&dialled);

	if (backend) {
		call->user_ip4 = backend->ip[3];
		call->user_port = backend->port;
	}
	return 1;
}

SEC("cgroup/connect6")
int connect6(struct bpf_sock_addr *call)
{
	struct end dialled = {{call->user_ip6[0], call->user_ip6[1], call->user_ip6[2], call->user_ip6[3]}, call->user_port};
	struct end *backend = balance(&dialled);

	if (backend) {
		for (int word = 0; word < 4; word++)
			call->user_ip6[word] = backend->ip[word];
		call->user_port = backend->port;
	}
	return 1;
}
