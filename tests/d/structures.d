/* Layout is the C compiler's, and assignment copies. */
typedef struct packet {
	char kind;
	long length;
	union {
		uint32_t word;
		uint8_t bytes[4];
	};
	struct { short low, high; } range[2];
	char label[4];
} packet_t;

packet_t first;
this packet_t copy;

BEGIN
{
	printf("%d %d %d\n", sizeof (packet_t), offsetof(packet_t, length), offsetof(struct packet, range));
	first.word = 0x01020304;
	first.range[1].high = -2;
	first.label = "ab";
	this->copy = first;
	first.word = 0;
	printf("%d %d %s\n", this->copy.bytes[0], this->copy.range[1].high, this->copy.label);
	first.label = "longer";
	printf("%s\n", first.label);
	exit(0);
}
