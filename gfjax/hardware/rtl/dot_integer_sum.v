// Adds a chunk of integer products exactly to a total, which then saturates or wraps.
module dot_integer_sum #(
    parameter LANES = 16,
    parameter A_BITS = 8,
    parameter A_SIGNED = 1,
    parameter B_BITS = 8,
    parameter B_SIGNED = 1,
    parameter WIDTH = 32,
    parameter SATURATES = 1
) (
    input  wire [LANES*A_BITS-1:0] a,
    input  wire [LANES*B_BITS-1:0] b,
    input  wire [WIDTH-1:0]        c,
    output wire [WIDTH-1:0]        result
);
  localparam CHUNK = A_BITS + B_BITS + $clog2(LANES) + 1;
  localparam WHOLE = (CHUNK > WIDTH ? CHUNK : WIDTH) + 1;

  // Baugh and Wooley's multiplier: each bit of b gives a row of partial products, in which those
  // of negative weight are inverted. A constant undoes that, so all rows go into one adder tree.
  localparam [A_BITS-1:0] A_SIGN = A_SIGNED << (A_BITS - 1);
  localparam [B_BITS-1:0] B_SIGN = B_SIGNED << (B_BITS - 1);
  localparam [A_BITS-1:0] A_REST = ~A_SIGN;
  localparam [B_BITS-1:0] B_REST = ~B_SIGN;
  localparam [CHUNK-1:0] CORRECTION = -LANES * (A_SIGN * B_REST + A_REST * B_SIGN);

  reg [A_BITS-1:0] row;
  reg [CHUNK-1:0]  chunk;
  integer i, j;
  always @* begin
    chunk = CORRECTION;
    for (j = 0; j < B_BITS; j = j + 1)
      for (i = 0; i < LANES; i = i + 1) begin
        row = (a[i*A_BITS+:A_BITS] & {A_BITS{b[i*B_BITS+j]}}) ^ (B_SIGN[j] ? A_REST : A_SIGN);
        chunk = chunk + (row << j);
      end
  end

  wire [WHOLE-1:0]     total = $signed(c) + $signed(chunk);
  wire [WHOLE-WIDTH:0] high = total[WHOLE-1:WIDTH-1];
  wire                 overflows = |high && ~&high;
  wire [WIDTH-1:0]     limit = {total[WHOLE-1], {(WIDTH - 1) {!total[WHOLE-1]}}};

  assign result = SATURATES && overflows ? limit : total[WIDTH-1:0];
endmodule
