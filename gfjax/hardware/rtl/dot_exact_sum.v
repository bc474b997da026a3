// Adds products to a fixed-point register in two's complement, and loses no bit: a Kulisch
// accumulator. With FLAGS, two more bits lie above it, which repeat the sign while it is finite.
// +Inf is 01, -Inf is 10 and NaN is 11, each followed by zeros.
module dot_exact_sum #(
    parameter LANES = 16,
    parameter EXP = 5,
    parameter DIGITS = 8,
    parameter DROP = 2,   // this many low bits of significand << exponent are always zero
    parameter TERM = 36,  // and the others are at most this many
    parameter WIDTH = 53,
    parameter FLAGS = 2   // or 0
) (
    input  wire [LANES*(EXP+DIGITS+4)-1:0] products,
    input  wire [FLAGS+WIDTH-1:0]          c,
    output wire [FLAGS+WIDTH-1:0]          result
);
  localparam PRODUCT = EXP + DIGITS + 4;
  // A term has its sign bit inverted, which spares extending it. This undoes that for them all.
  localparam [WIDTH-1:0] CORRECTION = -LANES << TERM;

  reg nan, infinite, zero, sign;  // of one product, as are the next two
  reg [EXP-1:0]          exponent;
  reg [DIGITS-1:0]       significand;
  reg signed [DIGITS:0]  value;
  reg [TERM+DROP:0]      term;
  reg [1:0]              flags;  // -Inf and +Inf, and both for NaN
  reg [WIDTH-1:0]        total;
  integer i;

  always @* begin
    flags = (c >> WIDTH) ^ {2{c[WIDTH-1]}};
    total = c[WIDTH-1:0] + CORRECTION;
    for (i = 0; i < LANES; i = i + 1) begin
      {nan, infinite, zero, sign, exponent, significand} = products[i*PRODUCT+:PRODUCT];
      flags = flags | {nan || (infinite && sign), nan || (infinite && !sign)};
      value = ({1'b0, significand} ^ {(DIGITS + 1) {sign}}) + sign;
      term = value <<< exponent;
      total = total + {!term[TERM+DROP], term[DROP+:TERM]};
    end
  end

  wire [1:0]       marks = FLAGS ? flags : 2'b00;
  wire [WIDTH+1:0] extended = {{2{total[WIDTH-1]}}, total};
  assign result = {marks, {WIDTH{1'b0}}} | (extended & {(WIDTH + 2) {~|marks}});
endmodule
