// A linear takum's code as a number. The exponent has a bias of 256.
module dot_decode_takum #(
    parameter WIDTH = 16
) (
    input  wire [WIDTH-1:0] code,
    output wire [WIDTH+8:0] number
);
  localparam BODY = WIDTH - 1;
  localparam MAN = WIDTH - 5;  // the bits of the longest fraction

  wire            sign = code[BODY];
  wire            blank = ~|code[BODY-1:0];
  wire [BODY-1:0] body = (code[BODY-1:0] ^ {BODY{sign}}) + sign;
  wire            direction = body[BODY-1];
  wire [2:0]      regime = body[MAN+:3] ^ {3{!direction}};

  // The first `regime` bits of the rest are the exponent's, and the others are the fraction.
  wire [MAN+6:0] fields = body[MAN-1:0] << regime;
  wire [6:0]     ones = ~(7'h7f << regime);
  wire [7:0]     size = ones + (fields[MAN+:7] ^ (direction ? 7'h00 : ones));
  wire [8:0]     exponent = {direction, direction ? size : ~size};

  assign number = {blank && sign, 1'b0, blank, sign, exponent, !blank, fields[MAN-1:0]};
endmodule
